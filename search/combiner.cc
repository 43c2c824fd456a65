#include "search/combiner.h"

#include <algorithm>

#include "search/draws.h"

namespace attnfuzz {
namespace {

// After this many cases little is left to meet. Starting over meets it all again, with other sizes and values.
constexpr int64_t kRound = 4000;
constexpr double kMaxExcess = 4;  // Of a case's cost over the limit.
constexpr int kProjectionRounds = 6;
// When so many choices in a row had the classes of earlier ones, the domain is too narrow to leave a choice.
constexpr int64_t kRepeatsToSettle = 4;

size_t Pairs(size_t n) { return n * (n - 1) / 2; }
size_t Triples(size_t n) { return Pairs(n) * (n - 2) / 3; }

size_t AnyClass(const Aspect& aspect, Random& random) {
  return random.Between(static_cast<int64_t>(aspect.begin), static_cast<int64_t>(aspect.end) - 1);
}

// An encoding that the domain would take away again leaves its blocks' head sizes behind. A backward pass would have
// taken the place of other options.
bool Takes(const Domain& domain, const Case& c) {
  static const Field &kEncoding = GetField("kv_dtype"), &kBackward = GetField("backward");
  return (!c.IsQuantized() || domain.Allows(kEncoding, kEncoding.get(c))) &&
         (!c.backward || domain.Allows(kBackward, 1));
}

// Entering a class gives the nearest amount that does it, and the classes do not tell one amount from another.
void RedrawAmounts(Case& c, Random& random) {
  for (int64_t* side : {&c.options.window_left, &c.options.window_right})
    if (*side >= 0 && random.Chance(0.6))
      *side = random.Chance(0.5) ? random.Between(0, c.kv_len) : Length(random, c.kv_len);
  for (Placement* placement : {&c.storage.q, &c.storage.k, &c.storage.v, &c.storage.out, &c.storage.mask})
    if (placement->offset > 0) placement->offset = random.Between(1, 7);
  for (int64_t* spare : {&c.storage.spare_keys, &c.storage.spare_seqlen})
    if (*spare == 1) *spare = Length(random, 130);
  if (c.options.chunk > 0 && random.Chance(0.6)) GetField("chunk").draw(c, random);
  if (c.indices != KeyLists::kNone) DrawKeyLists(c, random);
  if (c.backward) DrawDoutStrides(c, random);
  if (c.sparsity == 1 && c.edge_blocks == 0) c.sparsity = 0.5;  // Or no query would see a key.
}

}  // namespace

Case Typical(Random& random) {
  Case c{.dtype = DType::kF16, .batch = 2, .q_heads = 2, .kv_heads = 2, .q_len = 19, .kv_len = 70, .head_dim = 16};
  c.seed = random.Between(0, 0x7FFF);
  c.storage.page_order = PageOrder::kShuffled;
  return c;
}

Combiner::Combiner(bool crowded) : crowded_(crowded) {
  for (size_t n = 0; n < Classes().size(); ++n)
    combined_[n] = crowded || Aspects()[Classes()[n].aspect].kind != Aspect::kOption;
}

template <typename Visit>
void Combiner::ForEachTriple(const ClassSet& classes, Visit visit) {
  ClassSet later = classes & combined_;
  const std::vector<size_t> members = Members(later);
  for (size_t c = 0; c < members.size(); ++c) {
    later.reset(members[c]);
    for (size_t b = 0; b < c; ++b) {
      ClassSet* row = &seen_[Triples(members[c]) + Pairs(members[b])];
      for (size_t a = 0; a < b; ++a) visit(row[members[a]], later);
    }
  }
}

// A class of each aspect at random. The sizes take turns to choose first, since the last ones find little room.
Case Combiner::Spread(const Domain& domain, Form form, Random& random, double limit, const Cost& cost) const {
  Case c{.kv_len = random.Between(2, 16), .head_dim = 8};
  c.storage.form = form;
  std::vector<const Aspect*> order;
  for (const Aspect& aspect : Aspects().subspan(1)) order.push_back(&aspect);
  const auto is_free_size = [](const Aspect* aspect) {
    return aspect->kind == Aspect::kSize && aspect->draw != nullptr;
  };
  const auto first = std::ranges::find_if(order, is_free_size),
             last = std::find_if_not(first, order.end(), is_free_size);
  for (auto size = first; size != last; ++size) std::iter_swap(size, size + random.Between(0, last - size - 1));

  const double options = crowded_ ? random.OneOf({0.3, 0.6}) : 0.06;
  for (const Aspect* aspect : order) {
    if (!aspect->when.Holds(c) || (aspect->kind == Aspect::kOption && !random.Chance(options * aspect->share)))
      continue;
    for (int attempt = 0; attempt < 3; ++attempt) {
      Case next = c;
      const size_t index = AnyClass(*aspect, random);
      Enter(aspect->kind == Aspect::kOption ? std::max(index, aspect->begin + 1) : index, next, random);
      if (cost(next) > limit || !Takes(domain, next) || next.storage.form != form) continue;
      c = std::move(next);
      break;
    }
    if (aspect == *(last - 1)) DrawFormOptions(c, random);
  }
  return c;
}

std::optional<Case> Combiner::Next(const Domain& domain, Form form, Random& random, double limit, const Cost& cost,
                                   int candidates) {
  if (chosen_++ % kRound == 0) {
    seen_.assign(Triples(Classes().size()), {});
    chosen_sets_.clear();
  }
  if (repeats_ >= kRepeatsToSettle) candidates = 1;
  std::optional<Case> best;
  ClassSet classes;
  double best_score = -1;
  for (int n = 0; n < candidates; ++n) {
    const bool is_fresh = !best || n < candidates / 8;
    Case c = is_fresh ? Spread(domain, form, random, 2 * limit, cost) : *best;
    if (!is_fresh) {
      size_t index = 0;
      do index = AnyClass(random.Among(Aspects()), random);
      while (classes[index] || !combined_[index] || Classes()[index].aspect == 0);
      Enter(index, c, random);
      if (c.storage.form != best->storage.form || !Takes(domain, c)) continue;
    }
    if (!c.before.empty() && !is_fresh) DrawEarlierCall(c, random);  // It must keep the case's shape.
    if (!domain.Project(c, random, kProjectionRounds) || cost(c) > kMaxExcess * limit) continue;
    if (best && c.storage.form != form) continue;
    if (c.q_len == 0 || c.kv_len == 0) continue;  // It would use up its combinations and show nothing.
    const ClassSet met = ClassesOf(c);
    double news = 1;
    if (candidates > 1 && !chosen_sets_.contains(met)) {
      ForEachTriple(met, [&](const ClassSet& seen, const ClassSet& later) {
        const ClassSet unseen = later & ~seen;
        if (unseen.any()) news += static_cast<double>(unseen.count());
      });
    }
    const double score = news / (cost(c) + 2 * kMaxExcess * limit);
    if (score > best_score) std::tie(best, classes, best_score) = std::tuple(std::move(c), met, score);
  }
  if (!best) return best;
  const bool is_new = chosen_sets_.insert(classes).second;
  repeats_ = is_new ? 0 : repeats_ + 1;
  if (is_new) ForEachTriple(classes, [](ClassSet& seen, const ClassSet& later) { seen |= later; });
  RedrawAmounts(*best, random);
  // A mask that a case has only because the domain insists on one hides nothing so far.
  if (best->mask_pattern == MaskPattern::kOpen && !domain.Allows(GetField("mask"), 0)) DrawMaskValues(*best, random);
  return best;
}

}  // namespace attnfuzz
