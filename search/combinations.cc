#include "search/combinations.h"

#include <algorithm>
#include <utility>

#include "search/combiner.h"
#include "search/draws.h"

namespace attnfuzz {
namespace {

constexpr int kAttempts = 4, kProjectionRounds = 5;
constexpr size_t kMostChecks = 256, kTriesToAim = 16;
constexpr double kMaxExcess = 4;       // Of an aimed case's Work over the limit.
constexpr int64_t kAsksPerCount = 32;  // Counting the triples takes as long as a small case.
constexpr double kAimFrom = 0.9;       // The share of the triples that is met.

ClassSet Of(std::initializer_list<size_t> members) {
  ClassSet classes;
  for (const size_t n : members) classes.set(n);
  return classes;
}

// The classes of the aspects after that of class n.
ClassSet After(size_t n) {
  return (~ClassSet() >> (kMaxClasses - Classes().size())) & (~ClassSet() << Aspects()[Classes()[n].aspect].end);
}

// Calls `visit` with each (a, b, c) for a <= b <= c in the order of Bits(), where only a single class has b = c.
template <typename Visit>
void ForEachBit(Visit visit) {
  for (size_t b = 0, count = Classes().size(); b < count; ++b) {
    for (size_t a = 0; a <= b; ++a)
      for (size_t c = a == b ? b : b + 1; c < count; ++c) visit(a, b, c);
  }
}

// Calls `visit` with the first classes of the possible combinations of `size`, and the last ones that can follow them.
template <typename Visit>
void ForEachPossible(const Combinations& ruled_out, int size, Visit visit) {
  ClassSet singles;
  for (size_t a = 0; a < Classes().size(); ++a) singles[a] = !ruled_out.With(a, a)[a];
  for (const size_t a : Members(singles)) {
    const ClassSet seconds = singles & After(a) & ~ruled_out.With(a, a);
    if (size < 3) {
      visit(a, a, size == 1 ? Of({a}) : seconds);
      continue;
    }
    for (const size_t b : Members(seconds))
      visit(a, b, seconds & After(b) & ~ruled_out.With(b, b) & ~ruled_out.With(a, b));
  }
}

Coverage::Share ShareOf(const Coverage& coverage, int size) {
  Coverage::Share share;
  ForEachPossible(coverage.ruled_out, size, [&](size_t a, size_t b, const ClassSet& last) {
    share.met += static_cast<int64_t>((last & coverage.met.With(a, b)).count());
    share.possible += static_cast<int64_t>(last.count());
  });
  return share;
}

// Those of one size whose parts are all met, unless `any`.
std::vector<ClassSet> MissingOf(const Coverage& coverage, int size, bool any, size_t most = SIZE_MAX) {
  const Combinations& met = coverage.met;
  std::vector<ClassSet> missing;
  ForEachPossible(coverage.ruled_out, size, [&](size_t a, size_t b, const ClassSet& last) {
    if (missing.size() >= most || (last & ~met.With(a, b)).none()) return;
    for (const size_t c : Members(last & ~met.With(a, b))) {
      const bool has_parts = size == 3 ? met.With(a, a)[b] && met.With(a, a)[c] && met.With(b, b)[c]
                                       : size == 1 || (met.With(a, a)[a] && met.With(c, c)[c]);
      if (any || has_parts) missing.push_back(Of({a, b, c}));
    }
  });
  return missing;
}

std::optional<Case> Solve(const ClassSet& combination, const Domain& domain, Random& random) {
  std::vector<size_t> members = Members(combination);
  Domain wanted;
  for (const size_t n : members) wanted = wanted & Aspects()[Classes()[n].aspect].when & Classes()[n].domain;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    Case c = Typical(random);
    c.dtype = random.OneOf({DType::kF32, DType::kF16, DType::kBF16});
    for (int round = 0; round < kProjectionRounds; ++round) {
      for (const size_t n : members)
        if (round == 0 || !Classes()[n].domain.Holds(c)) Enter(n, c, random);
      wanted.Approach(c, random);
      domain.Approach(c, random);
      if (!c.before.empty()) GetField("earlier_calls").set(c, 1);
      Normalize(c);
      if ((ClassesOf(c) & combination) == combination && domain.Contains(c)) return c;
    }
    std::ranges::rotate(members, members.begin() + 1);
  }
  return std::nullopt;
}

// Takes a quarter off any sizes that the combination can spare.
void Cheapen(Case& c, const ClassSet& combination, const Domain& domain, double max_work) {
  using Sizes = std::vector<int64_t Case::*>;
  for (const Sizes& sizes : {Sizes{&Case::q_len, &Case::kv_len},
                             {&Case::q_len},
                             {&Case::kv_len},
                             {&Case::batch},
                             {&Case::q_heads, &Case::kv_heads}}) {
    for (Case less = c; Work(c) > max_work; c = less) {
      for (const auto size : sizes) less.*size = less.*size * 3 / 4;
      Normalize(less);
      if (less == c || (ClassesOf(less) & combination) != combination || !domain.Contains(less)) break;
    }
  }
}

}  // namespace

Combinations::Combinations() : rows_(Classes().size() * (Classes().size() + 1) / 2) {}

Combinations::Combinations(std::string_view bits) : Combinations() {
  size_t at = 0;
  ForEachBit([&](size_t a, size_t b, size_t c) {
    if (at / 8 < bits.size() && (bits[at / 8] >> at % 8 & 1) != 0) Row(a, b).set(c);
    ++at;
  });
}

std::string Combinations::Bits() const {
  std::string bits;
  size_t at = 0;
  ForEachBit([&](size_t a, size_t b, size_t c) {
    if (at % 8 == 0) bits += '\0';
    bits.back() = static_cast<char>(bits.back() | int{With(a, b)[c]} << at++ % 8);
  });
  return bits;
}

uint64_t Combinations::Version() {
  uint64_t hash = 0;
  for (size_t n = 0; n < Classes().size(); ++n) {
    const std::string text = ClassesText(Of({n}));
    hash = HashBytes(text.data(), text.size(), hash);
  }
  return hash;
}

void Combinations::AddAll(const ClassSet& classes) {
  const std::vector<size_t> members = Members(classes);
  for (size_t b = 0; b < members.size(); ++b)
    for (size_t a = 0; a <= b; ++a) Row(members[a], members[b]) |= classes;
}

void Combinations::Add(const ClassSet& combination) {
  const std::vector<size_t> members = Members(combination);
  Row(members.front(), members[members.size() == 3 ? 1 : 0]).set(members.back());
}

void Combinations::operator|=(const Combinations& other) {
  for (size_t n = 0; n < rows_.size(); ++n) rows_[n] |= other.rows_[n];
}

Coverage::Share Coverage::Pairs() const { return ShareOf(*this, 2); }
Coverage::Share Coverage::Triples() const { return ShareOf(*this, 3); }

std::vector<ClassSet> Coverage::Missing(size_t most) const {
  std::vector<ClassSet> missing;
  for (int size = 1; size <= 3 && missing.size() < most; ++size)
    std::ranges::copy(MissingOf(*this, size, false, most), std::back_inserter(missing));
  missing.resize(std::min(missing.size(), most));
  return missing;
}

void Coverage::RuleOut(const Domain& domain) {
  Random random(0);
  Combinations found;  // One case settles many.
  ruled_out = {};
  aims.clear();
  for (int size = 1; size <= 2; ++size) {
    for (const ClassSet& combination : MissingOf({found, ruled_out}, size, true)) {
      const std::vector<size_t> members = Members(combination);
      if (found.With(members.front(), members.front())[members.back()]) continue;
      const std::optional<Case> c = Solve(combination, domain, random);
      c ? found.AddAll(ClassesOf(*c)) : ruled_out.Add(combination);
    }
  }
}

void Coverage::CheckSimplest(const Domain& domain) {
  Random random(0);
  size_t possible = 0;
  for (const ClassSet& combination : Missing(kMostChecks)) {
    if (!Solve(combination, domain, random)) {
      ruled_out.Add(combination);
    } else if (++possible == kListedMissing) {
      return;
    }
  }
}

bool Coverage::IsWorthAiming() {
  if (!aims.empty()) return true;
  if (asked++ % kAsksPerCount != 0) return false;
  const Share share = Triples();
  return share.met < share.possible && static_cast<double>(share.met) >= kAimFrom * static_cast<double>(share.possible);
}

std::optional<Case> Coverage::Aim(const Domain& domain, Random& random, double max_work) {
  const auto is_affordable = [&](const Case& c) { return Work(c) <= kMaxExcess * max_work; };
  if (costly && is_affordable(*costly)) return std::exchange(costly, std::nullopt);
  if (aims.empty()) aims = MissingOf(*this, 3, true);
  for (size_t tries = 0; !aims.empty() && tries < kTriesToAim; ++tries) {
    std::swap(aims[random.Between(0, std::ssize(aims) - 1)], aims.back());
    const ClassSet triple = aims.back();
    aims.pop_back();
    const std::vector<size_t> members = Members(triple);
    if (met.With(members[0], members[1])[members[2]]) continue;
    std::optional<Case> c = Solve(triple, domain, random);
    if (!c) {
      ruled_out.Add(triple);
      continue;
    }
    Cheapen(*c, triple, domain, max_work);
    if (is_affordable(*c)) return c;
    costly = std::move(c);
  }
  return std::nullopt;
}

}  // namespace attnfuzz
