#include "triage/minimizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <unordered_set>
#include <utility>

#include "cases/recipe/case_text.h"
#include "cases/recipe/fields.h"

namespace attnfuzz {
namespace {

using Edit = std::function<void(Case&)>;
using Resize = std::function<void(Case&, int64_t)>;

// How far a value is from the simplest one.
double Distance(const Field& field, double value) {
  if (!field.Is(Field::kFloat)) return 2 * std::abs(value) + (value < 0);
  if (std::isnan(value)) return 0;
  int exponent = 0;
  const double fraction = std::frexp(std::abs(value), &exponent);
  return value == 0 ? 1e3 : (value < 0 ? 2e3 : 1) + (fraction == 0.5 ? 0 : 400 + fraction) + std::abs(exponent - 1.25);
}

// A size that most cases do without.
bool IsOptionalSize(const Field& field) { return field.name == "capacity" || field.Is(Field::kOptIn); }

// Counts of options, sizes and values, and then the distance of each field.
std::vector<double> Weights(const Case& c, const ParamChoices& params) {
  double options = static_cast<double>(c.steps.size()), size = 0, values = 0;
  std::vector<double> distances;
  for (const Field& field : Fields()) {
    if (field.Is(Field::kRedundant)) continue;
    const double value = field.get(c);
    distances.push_back(Distance(field, value));
    if (field.Is(Field::kSize)) {
      size += field.AppliesTo(c) ? std::log2(value + 2) : 0;
      options += IsOptionalSize(field) && !field.IsDefault(c);
    } else if (!field.IsDefault(c)) {
      (field.Is(Field::kPattern) ? values : options) += field.name == "empty" ? 100 : 1;
    }
  }
  for (const auto* list : {&c.q_lens, &c.kv_lens, &c.steps})
    distances.push_back(std::accumulate(list->begin(), list->end(), 0.0));
  for (const auto& [name, choices] : params) {
    const auto value = c.params.find(name);
    if (value != c.params.end())
      distances.push_back(static_cast<double>(std::ranges::find(choices, value->second) - choices.begin()));
  }
  std::vector<double> weights = {static_cast<double>(c.before.size()), options, size, values};
  weights.insert(weights.end(), distances.begin(), distances.end());
  for (const Case& earlier : c.before) {
    const std::vector<double> theirs = Weights(earlier, params);
    for (size_t n = 0; n < 4; ++n) weights[n] += theirs[n];
    weights.insert(weights.end(), theirs.begin(), theirs.end());
  }
  return weights;
}

// Smaller values to try, rising: the smallest ones, the edges of tiles, and those with the same remainders.
std::set<int64_t> SmallerSizes(int64_t size, int64_t least) {
  std::set<int64_t> sizes = {least, least + 1, least + 2, size - 1};
  for (int64_t tile = 2; tile <= size; tile *= 2) {
    sizes.insert({tile - 1, tile, tile + 1, tile + tile / 2, size % tile, size % tile + tile, size - tile});
  }
  for (int64_t factor = 2; factor <= 7; ++factor) sizes.insert(size % factor == 0 ? size / factor : least);
  std::erase_if(sizes, [&](int64_t value) { return value < least || value >= size; });
  return sizes;
}

// A few of those, far apart.
std::set<int64_t> FewSmallerSizes(int64_t size, int64_t least) {
  std::set<int64_t> sizes = {least, 2, 17, 65, 129, 1025, size / 2};
  std::erase_if(sizes, [&](int64_t value) { return value < least || value >= size; });
  return sizes;
}

int64_t GroupSize(const Case& c) { return c.q_heads / std::max<int64_t>(c.kv_heads, 1); }

// An edit of all the calls at once may ask one of them to grow at its front.
bool HasOrigins(const Case& c) {
  const auto& [batch, head, query, key, channel] = c.origin;
  return std::min({batch, head, query, key, channel}) >= 0 && std::ranges::all_of(c.before, HasOrigins);
}

class Minimizer {
 public:
  Minimizer(const Case& failing, const ShrinkProblem& problem) : best_(failing), problem_(problem) {}

  Shrunk Run() {
    for (const bool reveal : {false, true}) {
      reveal_ = reveal;
      for (std::optional<Case> last; !stopped_ && last != best_;) {
        last = best_;
        Pass();
      }
    }
    return {best_, !stopped_};
  }

 private:
  // Edits go to the judged call, to one earlier call, or to all of them at once.
  static constexpr int kJudged = -1, kAll = -2;

  void Pass() {
    DropCalls();
    for (target_ = best_.before.empty() ? kJudged : kAll; target_ < std::ssize(best_.before); ++target_) {
      DropOptions();
      ShrinkSequences();
      ShrinkSizes();
      if (Current().recording != 0) CropFronts();
      SimplifyValues();
    }
    target_ = kJudged;
  }

  const Case& Current() const { return target_ < 0 ? best_ : best_.before[target_]; }

  bool TryCase(Case c) {
    Normalize(c);
    if (stopped_ || !HasOrigins(c) || !Simpler(c, best_, problem_.params) || !problem_.allowed(c) ||
        !tried_.insert(CaseId(c)).second)
      return false;
    if ((stopped_ = problem_.exhausted()) || !problem_.fails(c)) return false;
    best_ = std::move(c);
    return true;
  }

  // With `reveal`, a candidate that passes gets another chance with other values.
  bool Try(const Edit& edit, bool reveal = false) {
    Case c = best_;
    if (target_ < 0) edit(c);
    for (int n = 0; n < std::ssize(c.before); ++n) {
      if (target_ == kAll || target_ == n) edit(c.before[n]);
    }
    if (TryCase(c)) return true;
    Normalize(c);
    if (!reveal || !reveal_ || !Simpler(c, best_, problem_.params) || !problem_.allowed(c)) return false;
    return std::ranges::any_of(problem_.revealing(c), [&](const Case& revealing) { return TryCase(revealing); });
  }

  void TrySizes(int64_t size, int64_t least, const Resize& resize) {
    const auto attempt = [&](int64_t value, bool reveal) { return Try([&](Case& c) { resize(c, value); }, reveal); };
    const bool many = size - least > 2;
    int64_t passes = least - 1, fails = size;
    for (const int64_t value : (problem_.costly_shapes ? FewSmallerSizes : SmallerSizes)(size, least)) {
      // Other values are tried where a fault most often starts: at once, or just past a tile.
      const bool likely =
          value <= least + 1 || value == size - 1 || std::has_single_bit(static_cast<uint64_t>(value - 1));
      if (attempt(value, likely || !many)) {
        fails = value;
        break;
      }
      passes = value;
    }
    for (bool first = true; fails - passes > 1; first = false) {
      // The size that failed is often an edge already.
      const int64_t middle = first && problem_.costly_shapes ? fails - 1 : std::midpoint(passes, fails);
      (attempt(middle, false) ? fails : passes) = middle;
    }
  }

  void DropCalls() {
    for (size_t run = best_.before.size(); run > 0; run /= 2) {
      for (size_t first = 0; first + run <= best_.before.size();) {
        Case c = best_;
        c.before.erase(c.before.begin() + first, c.before.begin() + first + run);
        if (!TryCase(c)) first += run;
      }
    }
    // The failure may lie in an earlier call or step itself.
    for (const Case& earlier : std::vector(best_.before)) TryCase(earlier);
    while (!best_.steps.empty()) {
      const auto last_step = [](Case& c) {
        c.storage.capacity = std::max(c.storage.capacity, c.kv_len);
        c.kv_len -= std::exchange(c.q_len, c.steps.back());
        c.steps.pop_back();
      };
      const auto first_dropped = [](Case& c) { c.steps.erase(c.steps.begin()); };
      if (!Try(first_dropped) && !Try(last_step)) break;
    }
  }

  void DropOptions() {
    // A fault that shows in the plain type has nothing to do with the encoding.
    Try([](Case& c) { c.kv_dtype = Encoded::kNo; }, true);
    Try([](Case& c) { c.backward = false; }, true);  // Nor one in the forward pass with the gradients.
    // Large steps first: for a crash or a hang, each candidate that fails is costly.
    Try([](Case& c) {
      Case plain{.backward = c.backward, .params = c.params, .before = c.before};
      for (const Field& field : Fields())
        if (field.Is(Field::kPlain)) field.set(plain, field.get(c));
      c = plain;
    });
    Try([](Case& c) {
      c.storage.q = c.storage.k = c.storage.v = c.storage.out = c.storage.mask = c.storage.dout = {};
    });
    Try(
        [](Case& c) {
          c.storage.form = Form::kDense;
          c.q_len = c.q_lens.empty() ? c.q_len : c.q_lens[0];
        },
        true);
    Try([](Case& c) { c.kv_heads = c.q_heads; }, true);
    // What fails with room to spare may fail with sequences that fill it.
    Try([](Case& c) {
      const int64_t spare = std::exchange(c.storage.spare_seqlen, 0);
      if (spare > 0) c.q_lens = c.kv_lens = {};
      c.q_len += spare;
      c.kv_len += spare;
    });
    for (const Field& field : Fields()) {
      if (field.IsDefault(Current()) || field.Is(Field::kPattern) || field.Is(Field::kRedundant)) continue;
      if (field.Is(Field::kSize) && !IsOptionalSize(field)) continue;
      if (!Try([&](Case& c) { field.set(c, field.Default(c)); }, true)) TryEarlierWords(field, true);
    }
    // The default scale of one channel is 1, which hides a scale that is left out or applied twice.
    Try([](Case& c) {
      if (c.head_dim != 1 || c.recording != 0) return;
      c.options.scale.reset();
      c.head_dim = 2;
    });
    // Where two tensors must differ, either may be the odd one.
    for (const auto other : {&Storage::q, &Storage::k}) Try([&](Case& c) { std::swap(c.storage.*other, c.storage.v); });
    Try([](Case& c) { c.options.window_left = -1; }, true);
    Try([](Case& c) { c.options.window_right = -1; }, true);
    for (const auto& [name, choices] : problem_.params) {
      for (const std::string& value : choices) Try([&](Case& c) { c.params[name] = value; });
    }
  }

  void TryEarlierWords(const Field& field, bool reveal) {
    for (double word = 0; !field.words.empty() && word < field.get(Current()); ++word) {
      if (Try([&](Case& c) { field.set(c, word); }, reveal)) return;
    }
  }

  void ShrinkSequences() {
    const auto keep = [](Case& c, int64_t first, int64_t count) {
      if (first + count > c.batch || (c.q_lens.empty() && c.kv_lens.empty())) return;
      for (auto [list, longest] : {std::pair(&c.q_lens, &c.q_len), std::pair(&c.kv_lens, &c.kv_len)}) {
        if (list->empty()) continue;
        *list = {list->begin() + first, list->begin() + first + count};
        *longest = std::ranges::max(*list);
      }
      c.batch = count;
      c.origin.batch += first;
    };
    for (const int64_t count : {1, 2}) {
      for (int64_t first = 0; first < std::min<int64_t>(Current().batch, 8); ++first)
        Try([&](Case& c) { keep(c, first, count); });
    }
    for (const auto list : {&Case::q_lens, &Case::kv_lens, &Case::steps}) {
      for (size_t n = 0; n < std::min<size_t>((Current().*list).size(), 8); ++n) {
        TrySizes((Current().*list)[n], 1, [&](Case& c, int64_t length) {
          if (n >= (c.*list).size()) return;
          (c.*list)[n] = length;
          if (list != &Case::steps) (list == &Case::q_lens ? c.q_len : c.kv_len) = std::ranges::max(c.*list);
        });
      }
    }
  }

  void ShrinkField(std::string_view name, int64_t least) {
    const Field& field = GetField(name);
    if (!field.AppliesTo(Current())) return;
    TrySizes(static_cast<int64_t>(field.get(Current())), least,
             [&](Case& c, int64_t size) { Steer(c, field, static_cast<double>(size)); });
  }

  void ShrinkSizes() {
    Try([](Case& c) {
      c.batch = c.q_heads = c.kv_heads = c.q_len = c.head_dim = 1;
      c.v_dim = -1;
    });
    ShrinkField("batch", 1);
    TrySizes(Current().kv_heads, 1, [](Case& c, int64_t heads) {
      c.q_heads = GroupSize(c) * heads;
      c.kv_heads = heads;
    });
    TrySizes(GroupSize(Current()), 1, [](Case& c, int64_t group) { c.q_heads = c.kv_heads * group; });
    if (Current().storage.invalid == Invalid::kHeads)
      Try([](Case& c) {
        c.q_heads = 3;
        c.kv_heads = 2;
      });
    for (const char* name :
         {"q_len", "kv_len", "head_dim", "v_dim", "page_size", "block_q", "block_k", "capacity", "top_k"})
      ShrinkField(name, 1);
    for (const Field& field : OptionFields())
      if (field.Is(Field::kSize)) ShrinkField(field.name, 0);

    // A fault that depends on the distance between two sizes needs both to move.
    TrySizes(std::min(Current().q_len, Current().kv_len), 1,
             [](Case& c, int64_t length) { Shorten(c, std::min(c.q_len, c.kv_len) - length, true); });
    TrySizes(Current().kv_len, 1, [](Case& c, int64_t length) { Shorten(c, c.kv_len - length, false); });
    TrySizes(std::max(Current().q_len, Current().kv_len), 1,
             [](Case& c, int64_t length) { c.q_len = c.kv_len = length; });
    for (const int64_t length : {1, 2, 3, 4}) Try([&](Case& c) { Miniature(c, length); }, true);
    while (Try(Halve, true)) {
    }
  }

  // The other steps keep the start of a recording, but what matters may lie further in.
  void CropFronts() {
    const auto crop = [&](int64_t Case::* size, int64_t Origin::* start) {
      TrySizes(Current().*size, 1, [&](Case& c, int64_t kept) {
        c.origin.*start += c.*size - kept;
        c.*size = kept;
      });
    };
    crop(&Case::batch, &Origin::batch);
    TrySizes(Current().kv_heads, 1, [&](Case& c, int64_t kept) {
      c.origin.head += (c.kv_heads - kept) * GroupSize(c);
      c.q_heads = kept * GroupSize(c);
      c.kv_heads = kept;
    });
    if (Current().kv_heads == 1) crop(&Case::q_heads, &Origin::head);
    // The last query of a causal call needs no causal rule, once the keys past it are gone.
    Try([](Case& c) {
      if (c.options.causal == Causal::kTopLeft) c.kv_len = std::min(c.kv_len, c.q_len);
      c.origin.query += c.q_len - 1;
      c.q_len = 1;
      c.options.causal = Causal::kNone;
    });
    crop(&Case::q_len, &Origin::query);
    crop(&Case::kv_len, &Origin::key);
    if (Current().v_dim < 0) crop(&Case::head_dim, &Origin::channel);
  }

  // Takes keys off the front, and queries too if asked, so that all that counts from the end stays where it is.
  static void Shorten(Case& c, int64_t by, bool queries) {
    if (by <= 0) return;
    c.kv_len -= by;
    c.origin.key += by;
    if (queries) {
      c.q_len -= by;
      c.origin.query += by;
    }
    if (c.storage.capacity > by) c.storage.capacity -= by;
    if (c.scores == Scores::kNeedleAt) c.needle -= by;
    if (c.mask_size > by) c.mask_size -= by;
    if (c.options.window_left >= by) c.options.window_left -= by;
    for (int64_t& length : c.kv_lens) length = length == 0 ? 0 : std::max<int64_t>(length - by, 1);
  }

  static void Halve(Case& c) {
    for (int64_t* size : {&c.q_len, &c.kv_len, &c.storage.capacity, &c.storage.page_size, &c.block_q, &c.block_k,
                          &c.mask_size, &c.top_k, &c.options.chunk}) {
      *size = (*size + 1) / 2;
    }
    for (int64_t* size : {&c.needle, &c.options.window_left, &c.options.window_right})
      *size = *size < 0 ? *size : *size / 2;
    for (auto* list : {&c.q_lens, &c.kv_lens, &c.steps}) {
      for (int64_t& length : *list) length = (length + 1) / 2;
    }
  }

  // The same options on a few keys, with every length that goes with them cut to match.
  static void Miniature(Case& c, int64_t keys) {
    if (c.kv_len <= keys) return;
    c.kv_len = keys;
    c.q_len = std::min(c.q_len, keys);
    c.storage.capacity = c.storage.capacity == 0                       ? 0
                         : c.storage.invalid == Invalid::kPastCapacity ? keys - 1
                                                                       : keys + 1;
    c.storage.page_size = std::min<int64_t>(c.storage.page_size, 2);
    c.block_q = c.block_k = c.mask_size = 1;
    c.top_k = std::min(c.top_k, keys);
    c.options.chunk = std::min(c.options.chunk, (keys + 1) / 2);
    c.options.window_left = std::min<int64_t>(c.options.window_left, 0);
    c.options.window_right = std::min<int64_t>(c.options.window_right, 0);
  }

  void SimplifyValues() {
    Try(
        [](Case& c) {
          c.scores = {};
          c.values = {};
          c.dout = {};
          c.score_gain = c.value_gain = c.dout_gain = c.seed = 0;
        },
        true);
    for (const auto gain :
         {&Case::score_gain, &Case::value_gain, &Case::dout_gain, &Case::needle, &Case::edge_blocks}) {
      const int64_t sign = Current().*gain < 0 ? -1 : 1;
      TrySizes(sign * (Current().*gain), 0, [&](Case& c, int64_t size) { c.*gain = sign * size; });
    }
    for (const char* name : {"scores", "values", "mask_pattern", "codes", "dout"})
      TryEarlierWords(GetField(name), false);
    for (const char* name :
         {"q_offset", "k_offset", "v_offset", "out_offset", "mask_offset", "mask_size", "spare_keys", "spare_seqlen"})
      ShrinkField(name, 1);
    for (const double sparsity : {0.0, 0.3, 0.5}) Try([&](Case& c) { c.sparsity = sparsity; });
    for (const Field& field : OptionFields()) {
      if (!field.Is(Field::kReal) || field.IsDefault(Current())) continue;
      const double value = field.get(Current());
      const double rounded = value == 0 ? 0 : std::copysign(std::ldexp(1.0, std::ilogb(value)), value);
      for (const double simple : {1.0, 2.0, 0.5, 0.0, -1.0, rounded, rounded / 2, rounded * 2})
        Try([&](Case& c) { Steer(c, field, simple); }, true);
    }
    for (int64_t seed = 0; seed < std::min<int64_t>(Current().seed, 8); ++seed) Try([&](Case& c) { c.seed = seed; });
  }

  Case best_;
  const ShrinkProblem& problem_;
  std::unordered_set<uint64_t> tried_;
  int target_ = kJudged;
  bool reveal_ = false, stopped_ = false;
};

}  // namespace

bool Simpler(const Case& a, const Case& b, const ParamChoices& params) {
  const auto order = Weights(a, params) <=> Weights(b, params);
  return order != 0 ? order < 0 : a != b && CaseLine(a) < CaseLine(b);
}

Shrunk Minimize(const Case& failing, const ShrinkProblem& problem) { return Minimizer(failing, problem).Run(); }

std::vector<Case> WithRevealingValues(const Case& c) {
  std::vector<Case> cases;
  const auto add = [&](Scores scores, Values values, int64_t seed) {
    Case& revealing = cases.emplace_back(c);
    revealing.scores = scores;
    revealing.values = values;
    revealing.seed = seed;
    revealing.recording = 0;
    if (seed != c.seed && !c.storage.dout_expand)
      revealing.dout = scores == Scores::kNormal ? Dout::kNormal : Dout::kLastRow;
    if (c.mask != MaskKind::kNone && seed != c.seed) revealing.mask_pattern = MaskPattern::kRandom;
    Normalize(revealing);
  };
  if (c.backward) add(Scores::kNeedlePairs, Values::kNormal, c.seed);
  add(Scores::kNeedleLast, Values::kNormal, c.seed);
  add(Scores::kNeedleFirst, Values::kNormal, c.seed);
  add(Scores::kNormal, Values::kNormal, c.seed == 1 ? 2 : 1);
  add(c.q_len > 1 ? Scores::kNeedleRandom : Scores::kRampUp, Values::kOneHot, c.seed == 0 ? 2 : 0);
  return cases;
}

std::vector<Case> WithOtherNoise(const Case& c) {
  constexpr int64_t kSeeds = 12;
  std::vector<Case> cases;
  for (int64_t seed = 0; seed < kSeeds; ++seed) {
    Case& noisy = cases.emplace_back(c);
    noisy.scores = {};
    noisy.values = c.dtype != DType::kF32 && seed % 2 == 1 ? Values::kMirrored : Values::kNormal;
    if (!c.storage.dout_expand) noisy.dout = {};
    noisy.value_gain = std::min<int64_t>(c.value_gain, 0);
    noisy.seed = seed;
    noisy.recording = 0;
    Normalize(noisy);
  }
  return cases;
}

}  // namespace attnfuzz
