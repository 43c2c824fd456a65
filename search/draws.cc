#include "search/draws.h"

#include <algorithm>
#include <cmath>

#include "cases/recipe/fields.h"

namespace attnfuzz {
namespace {

constexpr int64_t kMaxKeys = 1 << 20, kMaxRows = 1 << 17, kMaxHeadDim = 576;
constexpr int64_t kGridLimit = 1 << 16;  // Where a 16-bit index, or an axis of a launch grid, ends.

int64_t PowerOfTwoUpTo(int64_t size) { return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size))); }

// A multiple of a tile of 8 to 1,024, or next to one.
int64_t TileEdge(Random& random, int64_t high) {
  const int64_t tile = std::min(int64_t{8} << random.Between(0, 7), PowerOfTwoUpTo(std::max<int64_t>(high, 1)));
  const int64_t edge = tile * random.LogUpTo(high / tile);
  return std::clamp<int64_t>(edge + random.Between(-1, 1), 1, std::max<int64_t>(high, 1));
}

// In the top octaves of what can be afforded, often next to a power of two, where index types and launch grids end.
int64_t Stretched(Random& random, int64_t high) {
  const int64_t top = std::max<int64_t>(high >> random.Between(0, 2), 1);
  const int64_t power = PowerOfTwoUpTo(top);
  if (random.Chance(0.3)) return std::max<int64_t>(power + random.Between(-1, 1), 1);
  const int64_t size = random.Between(top / 2 + 1, top), tile = std::min(int64_t{8} << random.Between(0, 7), power);
  return random.Chance(0.5) ? size : std::max<int64_t>(size / tile * tile + random.Between(-1, 1), 1);
}

// The largest value of a size that keeps the case within `max_work`.
int64_t Affordable(Case& c, int64_t& size, int64_t limit, double max_work) {
  const int64_t before = size;
  const bool with_kv_heads = &size == &c.q_heads && c.kv_heads == c.q_heads;
  const auto work_at = [&](int64_t value) {
    size = value;
    if (with_kv_heads) c.kv_heads = value;
    return Work(c);
  };
  const double one = work_at(1), each = std::max(work_at(2) - one, 1.0);
  work_at(before);
  return static_cast<int64_t>(std::clamp(1 + (max_work - one) / each, 1.0, static_cast<double>(limit)));
}

// A key at which something may change: an end, a tile's edge, or anywhere.
int64_t KeyPosition(const Case& c, Random& random) {
  const int64_t last = std::max<int64_t>(c.kv_len - 1, 0);
  switch (random.Between(0, 3)) {
    case 0: return std::min(TileEdge(random, c.kv_len), last);
    case 1: return last - std::min(random.LogUpTo(c.kv_len) - 1, last);
    default: return random.Between(0, last);
  }
}

void DrawGroups(Case& c, Random& random) {
  const int64_t group = random.OneOf<int64_t>({2, 2, 3, 4, 4, 5, 7, 8, 16});
  c.kv_heads = c.q_heads > 16 ? c.q_heads / group + 1 : random.OneOf<int64_t>({1, 2, 2, 3, 4});
  c.q_heads = c.kv_heads * group;
}

std::array<Placement*, 5> Placements(Case& c) {
  return {&c.storage.q, &c.storage.k, &c.storage.v, &c.storage.out, &c.storage.mask};
}

void DrawStrides(Case& c, Random& random) {
  using enum Strides;
  const auto style = [&] { return random.OneOf({kTransposed, kTransposed, kPadded, kPadded, kPaddedOdd, kInner}); };
  const Strides common = style();
  const bool alike = random.Chance(0.25);
  for (Placement* placement : Placements(c))
    placement->strides = alike ? common : random.Chance(0.4) ? style() : kContiguous;
  if (c.backward) DrawDoutStrides(c, random);
}

void DrawFar(Case& c, Random& random) {
  (c.backward && random.Chance(0.2) ? &c.storage.dout : random.Among(Placements(c)))->strides =
      random.OneOf({Strides::kFar, Strides::kFarther});
  if (c.batch == 1 && random.Chance(0.5)) c.batch = random.Between(2, 3);
}

void DrawOffsets(Case& c, Random& random) {
  for (Placement* placement : Placements(c)) placement->offset = random.Chance(0.4) ? random.Between(1, 7) : 0;
}

void DrawZeroSize(Case& c, Random& random) {
  *random.OneOf({&c.batch, &c.q_heads, &c.q_len, &c.kv_len, &c.kv_len, &c.head_dim, &c.v_dim}) = 0;
}

void DrawEmpty(Case& c, Random& random) {
  c.storage.form != Form::kDense&& random.Chance(0.7) ? DrawEmptySequence(c, random) : DrawZeroSize(c, random);
}

void DrawSharedBuffer(Case& c, Random& random) { Steer(c, GetField("shared_buffer"), random.OneOf({1, 1, 2, 2, 3})); }

void DrawInvalid(Case& c, Random& random) {
  const bool cache = c.storage.form == Form::kCache || c.storage.form == Form::kDecode;
  Steer(c, GetField("invalid"),
        cache ? static_cast<double>(Invalid::kPastCapacity) : static_cast<double>(random.Between(1, 2)));
  if (cache && random.Chance(0.5)) c.storage.capacity = random.Between(1, c.kv_len - 1);
}

void DrawMagnitudes(Case& c, Random& random) {
  if (random.Chance(0.65)) {
    c.score_gain = random.Chance(0.6)   ? random.Between(-4, 8)
                   : random.Chance(0.6) ? random.Between(7, 14)
                                        : random.Between(12, 36);
    if (random.Chance(0.3)) c.scores = Scores::kNegative;
  } else {
    const bool half = c.dtype == DType::kF16;
    c.value_gain = random.Chance(0.6) ? random.Between(4, half ? 15 : 30) : -random.Between(6, half ? 22 : 40);
    // Flat attention over large values of one sign overflows a narrow sum.
    if (c.value_gain > 0 && random.Chance(0.5)) {
      c.scores = Scores::kConstant;
      c.values = random.OneOf({Values::kConstant, Values::kLargeMean, Values::kUniform});
    }
  }
}

// On one needle dQ and dK are all but zero, so most needles become pairs.
void DrawDout(Case& c, Random& random) {
  using enum Dout;
  const bool has_needle = c.scores >= Scores::kNeedleFirst && c.scores <= Scores::kNeedleRandom;
  if (random.Chance(has_needle ? 0.7 : 0.1)) c.scores = Scores::kNeedlePairs;
  // Among many queries, only a lone one shows what it adds to dK and dV.
  c.dout = random.Chance(c.q_len > 32 ? 0.4 : 0.1) ? random.OneOf({kFirstRow, kLastRow, kLastRow, kEdgeRow})
                                                   : random.OneOf({kNormal, kNormal, kNormal, kOnes, kOneHot});
  // Terms of one sign show how a long sum is rounded.
  if (c.storage.dout_expand || (c.q_len > 256 && random.Chance(0.3))) c.dout = kOnes;
  c.dout_gain = 0;
}

// Tiny, or large as under loss scaling.
void DrawDoutGain(Case& c, Random& random) {
  const bool half = c.dtype == DType::kF16;
  c.dout_gain = random.Chance(0.6) ? random.Between(4, half ? 15 : 30) : -random.Between(6, half ? 22 : 40);
}

void DrawPatterns(Case& c, Random& random) {
  using enum Scores;
  c.seed = random.Between(0, 0x7FFF);
  c.score_gain = c.value_gain = 0;
  c.recording = 0;
  c.nan_q = NanQuery::kNone;
  // Among many keys, only a dominant one shows what happens to it.
  if (random.Chance(c.kv_len > 64 ? 0.6 : 0.25)) {
    c.scores = random.OneOf(
        {kNeedleFirst, kNeedleLast, kNeedleLast, kNeedleAt, kNeedleAt, kNeedleDiagonal, kNeedleEdges, kNeedleRandom});
  } else {
    c.scores =
        random.Chance(0.35) ? kNormal : static_cast<Scores>(random.Between(0, static_cast<int64_t>(kUniformWide)));
  }
  c.needle = KeyPosition(c, random);
  if (c.scores == kNeedleDiagonal) {  // On the last key that a query sees, or on the first that it does not.
    c.needle = random.OneOf({int64_t{0}, int64_t{1}, -c.options.window_left, -c.options.window_left - 1,
                             c.options.window_right, c.options.window_right + 1});
  }
  c.values = random.Chance(0.4)   ? Values::kNormal
             : random.Chance(0.4) ? Values::kOneHot
                                  : static_cast<Values>(random.Between(0, static_cast<int64_t>(Values::kUniformWide)));
  if (c.scores == kTwoLevel && random.Chance(0.5)) c.values = Values::kByLevel;
  if (c.backward) DrawDout(c, random);
  if (c.IsQuantized())
    c.codes =
        random.OneOf({Codes::kFull, Codes::kFull, Codes::kVaried, Codes::kVaried, Codes::kSmall, Codes::kClipped});
}

}  // namespace

int64_t Length(Random& random, int64_t high) {
  return high > 8 && random.Chance(0.5) ? TileEdge(random, high) : random.LogUpTo(high);
}

int64_t HeadDim(Random& random) {
  if (random.Chance(0.4)) return random.OneOf<int64_t>({8, 16, 32, 64, 64, 128, 128, 256});
  if (random.Chance(0.3)) return 8 * random.Between(1, 32);
  return random.Chance(0.7) ? random.LogUpTo(40) : random.Between(1, 264);
}

std::vector<int64_t> Lengths(Random& random, int64_t batch, int64_t longest) {
  std::vector<int64_t> lengths(std::min<int64_t>(batch, 8));
  for (int64_t& length : lengths) length = random.Chance(0.5) ? random.Between(1, longest) : Length(random, longest);
  return lengths;
}

void DrawWindow(Case& c, Random& random) {
  const auto width = [&] { return random.Chance(0.1) ? 0 : Length(random, c.kv_len + 1); };
  c.options.window_left = random.Chance(0.85) ? width() : -1;
  c.options.window_right = c.options.window_left < 0 || random.Chance(0.5) ? width() : -1;
  c.options.window_align = random.OneOf({Causal::kTopLeft, Causal::kBottomRight});
}

void DrawMask(Case& c, Random& random) {
  c.mask = random.OneOf({MaskKind::kBool, MaskKind::kAdditive});
  c.mask_dtype = random.Chance(0.7) ? MaskType::kSame : random.OneOf({MaskType::kF32, MaskType::kF32, MaskType::kF16});
  c.mask_broadcast = random.Chance(0.4) ? 0 : random.Between(1, 15);
  c.storage.mask_expand = random.Chance(0.3);
  if ((c.mask_broadcast & 1) != 0 && c.batch == 1 && random.Chance(0.5)) c.batch = 2;
  DrawMaskValues(c, random);
}

void DrawAlibi(Case& c, Random& random) {
  c.alibi = random.OneOf({Alibi::kUsual, Alibi::kUsual, Alibi::kUnequal, Alibi::kPerSequence});
  if (c.alibi == Alibi::kPerSequence && c.batch == 1) c.batch = 2;
  if (!c.options.HasWindow()) c.options.window_align = random.OneOf({Causal::kTopLeft, Causal::kBottomRight});
}

void DrawSinks(Case& c, Random& random) {
  using enum Sinks;
  c.sinks = random.OneOf({kNear, kNear, kNear, kPrecise, kPrecise, kAbove, kBelow});
}

void DrawKeyLists(Case& c, Random& random) {
  c.indices = random.OneOf({KeyLists::kFull, KeyLists::kMixed});
  c.top_k = random.Chance(0.5) ? random.Between(1, c.kv_len + 2) : Length(random, c.kv_len + 2);
}

// Likenesses of 512 channels in 576, under one key head.
void DrawLatent(Case& c, Random& random) {
  const int64_t beyond = random.Chance(0.6) ? PowerOfTwoUpTo(std::max<int64_t>(c.head_dim / random.OneOf({2, 4, 9}), 1))
                                            : random.Between(0, c.head_dim - 1);
  c.v_dim = std::max<int64_t>(c.head_dim - beyond, 1);
  if (random.Chance(0.5)) c.kv_heads = 1;
  Steer(c, GetField("v_in_k"), 1);
}

void DrawScales(Case& c, Random& random) {
  c.scales_per = random.OneOf({ScalesPer::kTensor, ScalesPer::kHead, ScalesPer::kToken});
  const Encoded alike = c.kv_dtype == Encoded::kE5M2 ? Encoded::kE5M2 : Encoded::kE4M3;
  c.q_dtype = random.Chance(0.7) ? Encoded::kNo : random.Chance(0.9) ? alike : Encoded::kE5M2;
}

void DrawDoutStrides(Case& c, Random& random) {
  using enum Strides;
  c.storage.dout.strides =
      random.Chance(0.6) ? kContiguous : random.OneOf({kTransposed, kTransposed, kPadded, kPaddedOdd, kInner});
  c.storage.dout_expand = random.Chance(0.12);
  if (c.storage.dout_expand) c.dout = Dout::kOnes;
}

void DrawEarlierCall(Case& c, Random& random) {
  c.before.clear();
  Case earlier = c;
  switch (random.Between(0, 6)) {
    case 0:
    case 1: GetField("scale").draw(earlier, random); break;
    case 2:
    case 3: DrawStrides(earlier, random); break;
    case 4: earlier.nan_q = NanQuery::kAll; break;
    case 5: earlier.options.causal = c.options.causal == Causal::kNone ? Causal::kTopLeft : Causal::kNone; break;
    default: NudgeShape(earlier, random);
  }
  if (Work(earlier) > 4 * Work(c) + 1e7) earlier = c;  // Its cost was not weighed when the case was chosen.
  if (random.Chance(0.7)) earlier.seed = c.seed + 1;
  c.before = {earlier};
}

void DrawEmptySequence(Case& c, Random& random) {
  c.batch = std::max(c.batch, random.Between(2, 3));
  const bool keys = c.storage.form == Form::kDecode || random.Chance(0.4);
  std::vector<int64_t>& lengths = keys ? c.kv_lens : c.q_lens;
  lengths = Lengths(random, c.batch, keys ? c.kv_len : c.q_len);
  lengths[random.Between(0, std::ssize(lengths) - 1)] = 0;
}

void DrawCorner(Case& c, Random& random) {
  switch (random.Between(0, 8)) {
    case 0: c.options.scale = 0; break;
    case 1:
      c.options.scale = static_cast<float>(-random.Unit());
      c.score_gain = random.Between(0, 5);
      break;
    case 2: c.nan_q = random.OneOf({NanQuery::kOne, NanQuery::kAll}); break;
    case 3: DrawZeroSize(c, random); break;
    // A kernel may hide a key by a large finite number. That shows where a hidden needle scores past f16's range, and
    // yet so low that f32 resolves the other scores.
    case 4: std::tie(c.scores, c.score_gain) = std::pair(Scores::kNeedleRandom, random.Between(12, 14)); break;
    case 5: c.score_gain = random.Between(9, random.OneOf({14, 36})); break;
    default:
      if (random.Chance(0.5)) c.storage.form = random.OneOf({Form::kDecode, Form::kCache});
      DrawInvalid(c, random);
  }
}

void DrawShape(Case& c, Random& random, double max_work) {
  c.batch = c.q_heads = c.kv_heads = c.q_len = c.kv_len = 1;
  c.head_dim = HeadDim(random);
  const bool decode = c.storage.form == Form::kDecode;
  const double choice = random.Unit();
  // dK and dV sum over the queries, so a backward pass has its tiles and long sums on that axis too.
  if (choice < (c.backward ? 0.25 : 0.4)) {  // Long keys. The other sizes stay small, or the keys could not be long.
    if (random.Chance(0.6)) c.head_dim = random.OneOf<int64_t>({1, 2, 4, 8, 8, 16});
    const bool of_queries = c.backward && random.Chance(0.5);
    int64_t& length = of_queries ? c.q_len : c.kv_len;
    if (of_queries || (!decode && random.Chance(0.6))) (of_queries ? c.kv_len : c.q_len) = random.LogUpTo(8);
    if (random.Chance(0.3)) c.batch = random.Between(2, 3);
    if (random.Chance(0.2)) c.q_heads = c.kv_heads = 2;
    length = Stretched(random, Affordable(c, length, of_queries ? kMaxRows : kMaxKeys, max_work));
  } else if (choice < (max_work > 1e7 ? 0.6 : 0.5)) {
    int64_t& size = c.backward && random.Chance(0.5)
                        ? c.q_len
                        : *random.OneOf({&c.batch, &c.q_heads, decode ? &c.batch : &c.q_len});
    c.head_dim = random.LogUpTo(8);
    c.kv_len = random.LogUpTo(4);
    const int64_t affordable = Affordable(c, size, kMaxRows, max_work);
    size = 2 * affordable > kGridLimit && random.Chance(0.6) ? kGridLimit + random.Between(-1, 1)
                                                             : Stretched(random, affordable);
    c.kv_heads = c.q_heads;
  } else {
    c.batch = random.Chance(0.5) ? 1 : random.LogUpTo(6);
    c.q_heads = c.kv_heads = random.Chance(0.5) ? 1 : random.LogUpTo(max_work > 1e7 ? 32 : 6);
    const auto side =
        static_cast<int64_t>(std::sqrt(max_work / static_cast<double>(c.batch * c.q_heads * (2 * c.head_dim + 32))));
    c.q_len = decode ? 1 : random.Chance(0.4) ? Stretched(random, side + 1) : Length(random, 2 * side + 2);
    const int64_t keys = Affordable(c, c.kv_len, kMaxKeys, max_work);
    c.kv_len = !decode && random.Chance(0.3) ? c.q_len
               : random.Chance(0.4)          ? Stretched(random, keys)
                                             : Length(random, keys + 1);
    if (c.backward && c.kv_len > c.q_len && random.Chance(0.35)) std::swap(c.q_len, c.kv_len);
  }
  // A cache is often filled up to a tile's edge before the append.
  if (c.storage.form == Form::kCache && (c.kv_len < c.q_len || random.Chance(0.5))) c.kv_len += c.q_len;
}

void NudgeShape(Case& c, Random& random) {
  static const std::vector<const Field*> kSizes = [] {
    std::vector<const Field*> sizes;
    for (const char* name :
         {"batch", "q_heads", "kv_heads", "q_len", "q_len", "kv_len", "kv_len", "kv_len", "head_dim", "head_dim",
          "window_left", "page_size", "block_q", "block_k", "mask_size", "capacity", "chunk", "top_k"}) {
      sizes.push_back(&GetField(name));
    }
    return sizes;
  }();
  const Field* field = random.Among(kSizes);
  while (!field->AppliesTo(c) || field->get(c) < (field->name == "chunk" ? 1 : 0)) field = random.Among(kSizes);
  const auto size = static_cast<int64_t>(field->get(c));
  int64_t next = 0;
  switch (random.Between(0, 5)) {
    case 0: next = size + random.OneOf({-1, 1}); break;
    case 1: next = size + random.Between(-8, 8); break;
    case 2: next = random.OneOf({size * 2, size / 2, size * 3}); break;
    case 3:
      next = random.OneOf({c.q_len, c.kv_len});
      next += random.Between(-1, 1);
      break;
    default: next = field->name == "head_dim" ? HeadDim(random) : Length(random, 4 * size + 64);
  }
  Steer(c, *field,
        static_cast<double>(std::clamp<int64_t>(next, 1, field->name == "head_dim" ? kMaxHeadDim : kMaxKeys)));
}

void FitWork(Case& c, Random& random, double max_work, const int64_t* keep) {
  for (int attempt = 0; attempt < 200 && Work(c) > max_work; ++attempt) {
    int64_t* size =
        random.OneOf({&c.batch, &c.kv_heads, &c.q_len, &c.kv_len, &c.head_dim, &c.v_dim, &c.storage.page_size});
    const bool is_small = *size <= (size == &c.head_dim || size == &c.storage.page_size ? 8 : 2);
    const int64_t least = size == &c.head_dim || size == &c.v_dim ? BlockOf(c.kv_dtype) : 1;
    if (*size <= least || (attempt < 30 && (size == keep || is_small))) continue;
    if (size == &c.kv_heads) c.q_heads = c.q_heads / c.kv_heads * (c.kv_heads / 2);
    if (size == &c.kv_len) {
      c.storage.capacity /= 2;
      c.top_k = (c.top_k + 1) / 2;
    }
    *size /= 2;
    if (c.storage.v_in_k && size == &c.head_dim) c.v_dim /= 2;
    c.before.clear();
  }
  // Or a case with a million heads in one group would stay large at every limit, and its kin would crowd out the small.
  while (c.kv_heads > 0 && c.q_heads >= 2 * c.kv_heads && Work(c) > max_work)
    c.q_heads = c.q_heads / c.kv_heads / 2 * c.kv_heads;
}

void DrawFormOptions(Case& c, Random& random) {
  Storage& storage = c.storage;
  if (storage.form == Form::kDense) return;
  const bool varied = random.Chance(storage.form == Form::kCache || storage.form == Form::kSparse ? 0.3 : 0.75);
  if (varied && c.batch == 1 && random.Chance(0.6)) c.batch = random.Between(2, 4);
  c.kv_lens = varied ? Lengths(random, c.batch, c.kv_len) : std::vector<int64_t>();
  c.q_lens = varied && random.Chance(0.7) ? Lengths(random, c.batch, c.q_len) : std::vector<int64_t>();
  if (varied && c.q_len == c.kv_len && random.Chance(0.5)) c.q_lens = c.kv_lens;
  storage.fill = random.OneOf({Fill::kLoud, Fill::kNan});
  storage.capacity = random.Chance(0.25) ? 0 : c.kv_len + random.LogUpTo(c.kv_len + 16);
  storage.page_size = random.Chance(0.75) ? int64_t{1} << random.Between(0, 8) : random.LogUpTo(300);
  storage.page_order = random.Chance(0.06)  ? PageOrder::kFar
                       : random.Chance(0.7) ? PageOrder::kShuffled
                                            : PageOrder::kInOrder;
  storage.spare_keys = random.Chance(0.3) ? Length(random, 130) : 0;
  storage.spare_seqlen = random.Chance(0.2) ? Length(random, 130) : 0;
  storage.freed_pages = random.Chance(0.5);
  c.steps.clear();
  while (storage.form == Form::kCache && c.steps.size() < 3 && random.Chance(0.25))
    c.steps.push_back(random.LogUpTo(c.q_len + 2));
  if (storage.form != Form::kSparse) return;
  const auto block = [&](int64_t length) {
    const int64_t size = std::max<int64_t>(length / random.LogUpTo(24), 1);
    return random.Chance(0.7) ? PowerOfTwoUpTo(size) : size;
  };
  c.block_q = block(c.q_len);
  c.block_k = block(c.kv_len);
  c.sparsity = random.OneOf({0.0, 0.3, 0.5, 0.5, 0.7, 0.9, 1.0});
  c.edge_blocks = random.Chance(0.2) ? 1 : 0;
}

void DrawValues(Case& c, Random& random) {
  DrawPatterns(c, random);
  if (random.Chance(0.25)) DrawMagnitudes(c, random);
  if (c.backward && random.Chance(0.25)) DrawDoutGain(c, random);
  if (random.Chance(0.03)) c.nan_q = random.OneOf({NanQuery::kOne, NanQuery::kAll});
}

void DrawRevealingValues(Case& c, Random& random) {
  using enum Scores;
  DrawPatterns(c, random);
  // Normal scores show every key of a short row. Of a long one, each query's needle shows one.
  const bool has_many_rows = c.batch * c.q_heads * c.q_len >= 16;
  if (random.Chance(c.kv_len > 256 && c.dtype != DType::kF32 ? 0.2 : 0.6)) {
    c.scores = kNormal;
  } else if (c.scores < kNeedleFirst || c.scores > kNeedleRandom || random.Chance(0.5)) {
    c.scores = has_many_rows ? random.OneOf({kNeedleEdges, kNeedleEdges, kNeedleRandom}) : kNeedleLast;
  }
  if (c.backward && c.scores != kNormal && random.Chance(0.8)) c.scores = kNeedlePairs;
  c.values = random.OneOf({Values::kNormal, Values::kNormal, Values::kOneHot});
  if (c.codes == Codes::kSmall) c.codes = Codes::kVaried;
}

void DrawMaskValues(Case& c, Random& random) {
  const MaskPattern last = c.mask == MaskKind::kBool ? MaskPattern::kTree : MaskPattern::kConstant;
  c.mask_pattern = random.Chance(0.2) ? MaskPattern::kRandom
                                      : static_cast<MaskPattern>(random.Between(0, static_cast<int64_t>(last)));
  if (IsPacked(c.storage.form) && random.Chance(0.3)) c.mask_pattern = MaskPattern::kTree;
  c.mask_size = std::max<int64_t>(KeyPosition(c, random), 1);
  c.mask_hidden =
      random.OneOf({MaskHidden::kInfinity, MaskHidden::kInfinity, MaskHidden::kMinus1e4, MaskHidden::kLowest});
}

std::span<const OptionDraw> OptionDraws() {
  static constexpr OptionDraw kOwn[] = {
      {0.25, DrawGroups},
      {0.1, [](Case& c, Random& random) { c.v_dim = HeadDim(random); }},
      {0.15, DrawWindow},
      {0.3, DrawMask},
      {0.06, DrawAlibi},
      {0.08, DrawSinks},
      {0.05, DrawKeyLists},
      {0.05, DrawLatent},
      {0.2, [](Case& c, Random& random) { c.storage.layout = random.OneOf({Layout::kBSHD, Layout::kBSH}); }},
      {0.15, DrawStrides},
      {0.02, DrawFar},
      {0.06, DrawOffsets},
      {0.08, [](Case& c, Random& random) { c.storage.kv_shared = static_cast<Shared>(random.Between(1, 3)); }},
      {0.06, DrawSharedBuffer},
      {0.03, DrawEmpty},
      {0.015, DrawInvalid},
      {0.03, DrawEarlierCall},
  };
  static const std::vector<OptionDraw> kDraws = [] {
    std::vector<OptionDraw> draws;
    for (const Field& field : OptionFields())
      if (field.draw != nullptr) draws.push_back({field.chance, field.draw});
    draws.insert(draws.end(), std::begin(kOwn), std::end(kOwn));
    return draws;
  }();
  return kDraws;
}

}  // namespace attnfuzz
