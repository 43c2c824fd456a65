#include "cases/recipe/domain.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/errors.h"
#include "base/limits.h"
#include "base/words.h"
#include "cases/recipe/footprint.h"

namespace attnfuzz {
namespace {

bool InRanges(const Term& term, double value) {
  if (term.modulus > 0) value = static_cast<double>(static_cast<int64_t>(value) % term.modulus);
  const auto holds = [&](Term::Range range) {
    return std::isnan(value) ? std::isnan(range.low) : range.low <= value && value <= range.high;
  };
  return std::ranges::any_of(term.ranges, holds);
}

// The values that `relation bound` admits.
Term::Range Bounded(std::string_view relation, double bound, bool whole) {
  if (relation == "<") return {-kInfinity, whole ? bound - 1 : std::nextafter(bound, -kInfinity)};
  if (relation == ">") return {whole ? bound + 1 : std::nextafter(bound, kInfinity), kInfinity};
  return {relation == "<=" ? -kInfinity : bound, relation == ">=" ? kInfinity : bound};
}

Term::Range ParseRange(const Field& field, const std::string& text) {
  const size_t dots = field.words.empty() ? text.find("..") : std::string::npos;
  if (dots == std::string::npos) return {field.Parse(text), field.Parse(text)};
  const Term::Range range{dots == 0 ? -kInfinity : field.Parse(text.substr(0, dots)),
                          dots + 2 == text.size() ? kInfinity : field.Parse(text.substr(dots + 2))};
  if (!(range.low <= range.high)) throw InputError("the range {} is empty", text);
  return range;
}

Term ParseTerm(const std::string& text) {
  const size_t begin = text.find_first_of("=!<>"), end = text.find_first_not_of("=!<>", begin);
  if (begin == 0 || end == std::string::npos) {
    const std::vector<std::string> sets = {"contiguous", "plain", "no-corners"};
    throw InputError("expected a form such as dtype=f16, kv_len=1..4096, kv_len%128=0, contiguous or plain" +
                     Suggestion(text, sets));
  }
  const std::string left = Lowercase(text.substr(0, begin)), relation = text.substr(begin, end - begin),
                    right = text.substr(end);
  const bool equality = relation == "=" || relation == "==" || relation == "!=";
  if (!equality && relation != "<" && relation != "<=" && relation != ">" && relation != ">=")
    throw InputError("'{}' is none of =, !=, <, <=, > and >=", relation);
  const size_t percent = left.find('%');
  Term term{.field = &GetField(left.substr(0, percent)), .negated = relation == "!="};
  const Field& field = *term.field;
  const bool whole = !field.Is(Field::kReal);
  if (!field.words.empty() && !equality) throw InputError("{} is no number: use = or !=", field.name);
  if (percent != std::string::npos) {
    const double modulus = ParseNumber(left.substr(percent + 1)).value_or(0);
    if (!whole || !field.words.empty() || modulus < 1 || modulus > field.max || modulus != std::floor(modulus))
      throw InputError("a remainder needs a size and a positive whole number, as in kv_len%128=0");
    term.modulus = static_cast<int64_t>(modulus);
  }
  if (field.words.empty() && term.modulus == 0) term.other = FindField(Lowercase(right));
  if (term.other != nullptr) {
    if (!whole || term.other->Is(Field::kReal) || !term.other->words.empty())
      throw InputError("only sizes can be compared");
    term.ranges = {Bounded(relation, 0, true)};
  } else if (Lowercase(right) == "any") {
    term.ranges = {{-kInfinity, kInfinity}, {std::nan(""), std::nan("")}};
  } else if (equality) {
    Field remainder = field;
    if (term.modulus > 0) {
      remainder.min = 0;
      remainder.max = static_cast<double>(term.modulus - 1);
    }
    for (const std::string& item : Split(right, ",")) term.ranges.push_back(ParseRange(remainder, item));
  } else {
    term.ranges = {Bounded(relation, field.Parse(right), whole)};
  }
  if (term.ranges.empty()) throw InputError("no value is given");
  return term;
}

// Splits at spaces, and at commas that a new comparison follows. Spaces around an operator do not count.
std::vector<std::string> SplitClauses(std::string_view text) {
  constexpr std::string_view kOperators = "=!<>%|,";
  std::vector<std::string> words;
  for (const std::string& word : Split(text, " \t\r\n;")) {
    const bool joins = !words.empty() && (kOperators.find(words.back().back()) != std::string_view::npos ||
                                          kOperators.find(word.front()) != std::string_view::npos);
    (joins ? words.back() : words.emplace_back()) += word;
  }
  std::vector<std::string> clauses;
  for (const std::string& word : words) {
    bool first = true;
    for (const std::string& item : Split(word, ",")) {
      const bool starts = item.find_first_of("=<>") < item.find('|') || item == "plain";
      if (std::exchange(first, false) || starts) {
        clauses.push_back(item);
      } else {
        clauses.back() += "," + item;
      }
    }
  }
  return clauses;
}

// The clauses that a named set or a field of every tensor stands for. Empty for an ordinary clause.
std::vector<std::string> Expansion(const std::string& clause) {
  const std::string lower = Lowercase(clause);
  if (lower == "contiguous")
    return {"strides=contiguous", "offsets=0",      "kv_shared=none|form=paged",
            "mask_expand=no",     "dout_expand=no", "shared_buffer=none"};
  if (lower == "q_lens<=kv_lens" || lower == "kv_lens>=q_lens") return {"surplus_queries=no"};
  if (lower == "no-corners") {
    // The lengths are the longest, so a batch may still hold an empty sequence.
    return {"scale>0",   "large_scores=no", "nan_q=none", "invalid=none", "batch>0",
            "q_heads>0", "q_len>0",         "kv_len>0",   "head_dim>0",   "v_dim>0"};
  }
  std::vector<std::string> clauses;
  if (lower == "plain") {
    clauses = {"own_v_dim=no", "earlier_calls=no", "recorded=no"};
    for (const Field& field : Fields()) {
      if (!field.Is(Field::kPlain) && !field.Is(Field::kDerived) && field.follows == nullptr)
        clauses.push_back(field.DefaultClause());
    }
  }
  const size_t end = std::min(lower.find_first_of("=!<>%"), lower.size());
  const std::string name = lower.substr(0, end);
  if (name == "strides" || name == "offsets") {
    for (const char* tensor : {"q", "k", "v", "out", "mask", "dout"}) {
      clauses.push_back(fmt::format("{}_{}{}", tensor, name == "strides" ? name : "offset", clause.substr(end)));
    }
  }
  return clauses;
}

// A value near `value` for a term about a number. Folding into the range keeps draws spread, where clamping would not.
double NearbyValue(const Term& term, double value, Random& random) {
  const Field& field = *term.field;
  const Term::Range range = random.Among(term.ranges);
  if (term.negated)
    return std::isnan(value) ? 1 : value + static_cast<double>(random.OneOf({-1, 1}) * random.LogUpTo(64));
  if (term.modulus > 0) {
    const auto modulus = static_cast<double>(term.modulus);
    const double multiple = std::floor(value / modulus) + (random.Chance(0.7) ? 1 : 0);
    return multiple * modulus + std::max(range.low, 0.0);
  }
  if (std::isnan(range.low) || range.low == range.high) return range.low;
  const double low = std::max(range.low, field.min), high = std::min(range.high, field.max);
  if (field.Is(Field::kReal)) {
    if (low <= -value && -value <= high) return -value;
    const double from = std::max(low, std::min(high - 1, -1.0));
    return from + random.Unit() * (std::min(high, std::max(from + 1, 1.0)) - from);
  }
  return low + std::fmod(std::abs(value), std::max(high - low + 1, 1.0));
}

// Refuses clauses whose lower bounds leave no case within the limits.
void CheckSmallestCase(const std::vector<Clause>& clauses) {
  constexpr std::string_view kSizes[] = {"batch", "q_heads", "kv_heads", "q_len", "kv_len", "head_dim", "v_dim"};
  Case c{.dtype = DType::kF16, .v_dim = 1};
  for (const Clause& clause : clauses) {
    const Term& term = clause.terms[0];
    const Field& field = *term.field;
    if (clause.terms.size() > 1 || term.negated || term.modulus > 0 || term.other != nullptr) continue;
    const double least = std::ranges::min(term.ranges, {}, &Term::Range::low).low;
    if (std::ranges::count(kSizes, field.name) > 0 && least > field.get(c)) field.set(c, least);
  }
  c.q_heads = std::max(c.q_heads, c.kv_heads);
  CheckLimits(c);
}

}  // namespace

bool Term::Holds(const Case& c) const {
  if (!field->AppliesTo(c)) return true;
  if (other == nullptr && modulus == 0 && ranges.size() == 1) {  // Most are, and a case meets hundreds on its way.
    if (const double value = field->get(c); !std::isnan(value))
      return (ranges[0].low <= value && value <= ranges[0].high) != negated;
  }
  const double value = field->get(c) - (other != nullptr ? other->get(c) : 0);
  // An absent scale counts as the default that it stands for, too.
  const bool by_default =
      std::isnan(value) && InRanges(*this, 1 / std::sqrt(std::max<double>(1, static_cast<double>(c.head_dim))));
  return (by_default || InRanges(*this, value)) != negated;
}

bool Clause::Holds(const Case& c) const {
  return std::ranges::any_of(terms, [&](const Term& term) { return term.Holds(c); });
}

void Domain::Add(const std::string& clause) {
  if (const auto parts = Expansion(clause); !parts.empty()) {
    for (const std::string& part : parts) Add(part);
    return;
  }
  Clause parsed{.text = clause};
  try {
    for (const std::string& term : Split(clause, "|")) parsed.terms.push_back(ParseTerm(term));
    if (parsed.terms.empty()) throw InputError("no field is named");
  } catch (const InputError& error) {
    throw InputError("in '{}': {}", Excerpt(clause), error.what());
  }
  if (clauses_.size() == limits::kClauses)
    throw InputError("a set of cases is past the limit of {} clauses", limits::kClauses);
  clauses_.push_back(std::move(parsed));
}

Domain Domain::Parse(std::string_view text) {
  Domain domain;
  for (const std::string& clause : SplitClauses(text)) domain.Add(clause);
  try {
    CheckSmallestCase(domain.clauses_);
  } catch (const InputError& error) {
    throw InputError("at the least sizes of '{}', {}", Excerpt(text), error.what());
  }
  return domain;
}

Domain Domain::ParseDeclared(std::string_view text) {
  Domain domain = Parse(text);
  for (const Field& field : Fields()) {
    if (field.Is(Field::kOptIn) && !domain.Names(field)) domain.Add(field.DefaultClause());
  }
  std::erase_if(domain.clauses_, [](const Clause& clause) { return Lowercase(clause.text).ends_with("=any"); });
  return domain;
}

bool Domain::Names(const Field& field) const {
  return std::ranges::any_of(
      clauses_, [&](const Clause& clause) { return clause.terms.size() == 1 && clause.terms[0].field == &field; });
}

std::map<std::string, std::vector<std::string>> Domain::Equalities(std::string_view text) {
  std::map<std::string, std::vector<std::string>> equalities;
  const std::vector<std::string> typed = SplitClauses(text);  // What a named set stands for does not count.
  for (const Domain domain = Parse(text); const Clause& clause : domain.clauses_) {
    if (std::ranges::count(typed, clause.text) == 0 || clause.text.find_first_of("!<>%|") != std::string::npos)
      continue;
    const Term& term = clause.terms[0];
    std::vector<std::string>& words = equalities[term.field->name];
    for (size_t n = 0; n < term.field->words.size(); ++n)
      if (InRanges(term, static_cast<double>(n))) words.push_back(term.field->words[n]);
  }
  return equalities;
}

Domain Domain::operator&(const Domain& other) const {
  Domain both = *this;
  for (const Clause& clause : other.clauses_) {
    if (std::ranges::count(clauses_, clause.text, &Clause::text) == 0) both.clauses_.push_back(clause);
  }
  return both;
}

Domain Domain::Without(const std::vector<std::string_view>& fields) const {
  const auto mentions = [&](const Term& term) { return std::ranges::count(fields, term.field->name) > 0; };
  Domain wider = *this;
  std::erase_if(wider.clauses_, [&](const Clause& clause) { return std::ranges::any_of(clause.terms, mentions); });
  return wider;
}

bool Domain::Holds(const Case& c) const {
  return std::ranges::all_of(clauses_, [&](const Clause& clause) { return clause.Holds(c); });
}

const Clause* Domain::Broken(const Case& c) const {
  for (const Clause& clause : clauses_) {
    const auto holds = [&](const Case& call) { return clause.Holds(call); };
    if (!holds(c)) return &clause;
    if (!std::ranges::all_of(c.before, holds) && clause.terms[0].field->name != "earlier_calls") return &clause;
  }
  return nullptr;
}

bool Domain::Allows(const Field& field, double value) const {
  return std::ranges::all_of(clauses_, [&](const Clause& clause) {
    const Term& term = clause.terms[0];
    return clause.terms.size() > 1 || term.field != &field || term.other != nullptr ||
           InRanges(term, value) != term.negated;
  });
}

void Domain::Satisfy(const Term& term, Case& c, Random& random) const {
  const Field& field = *term.field;
  if (term.other != nullptr) {
    const Term::Range range = term.ranges[0];
    const double gap = term.negated ? 1 : std::clamp(term.other->get(c) - field.get(c), range.low, range.high);
    // Move the field that follows the other by default, as kv_heads does q_heads.
    if (field.follows != nullptr || (term.other->follows == nullptr && random.Chance(0.5))) {
      Steer(c, field, term.other->get(c) + gap);
    } else {
      Steer(c, *term.other, field.get(c) - gap);
    }
    return;
  }
  double value = field.get(c);
  for (int attempt = 0; attempt < 64; ++attempt) {
    if (!field.words.empty() || (term.negated && field.max - field.min < 64)) {
      value = static_cast<double>(random.Between(static_cast<int64_t>(field.min), static_cast<int64_t>(field.max)));
    } else if (InRanges(term, value) == term.negated) {
      value = NearbyValue(term, value, random);
    } else {  // Some other clause about this field objects.
      for (const Clause& clause : clauses_) {
        const Term& rival = clause.terms[0];
        const bool objects = clause.terms.size() == 1 && rival.field == &field && rival.other == nullptr &&
                             InRanges(rival, value) == rival.negated;
        if (objects) value = NearbyValue(rival, value, random);
      }
    }
    if (InRanges(term, value) != term.negated && Allows(field, value)) return Steer(c, field, value);
  }
}

void Domain::Approach(Case& c, Random& random) const {
  for (const Clause& clause : clauses_) {
    if (!clause.Holds(c)) Satisfy(random.Among(clause.terms), c, random);
  }
}

bool Domain::Project(Case& c, Random& random, int rounds) const {
  for (int round = 0; round < rounds; ++round) {
    if (c.batch > int64_t{limits::kLengths}) {
      c.q_lens.clear();
      c.kv_lens.clear();
    }  // Normalize would fill them.
    Normalize(c);
    if (Contains(c)) return IsRunnable(c);
    Approach(c, random);
    for (Case& earlier : c.before) Without({"earlier_calls"}).Project(earlier, random);
  }
  return false;
}

std::string Domain::Text() const {
  std::vector<std::string_view> texts;
  for (const Clause& clause : clauses_) texts.push_back(clause.text);
  return Join(texts, " ");
}

}  // namespace attnfuzz
