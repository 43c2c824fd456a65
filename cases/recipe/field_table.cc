// A row for each field of a case that is no member of Options.
#include <algorithm>

#include "cases/recipe/field_rows.h"
#include "cases/values/patterns.h"

namespace attnfuzz {
namespace {

using enum Field::Flags;
constexpr double kMaxSeed = 0x1p53 - 1, kLargeScore = 1e4, kLength = limits::kLength;

bool HasPatterns(const Case& c) { return c.recording == 0; }
bool HasOwnValues(const Case& c) { return HasPatterns(c) && c.storage.shared_buffer != SharedBuffer::kSame; }
bool HasOwnV(const Case& c) { return !c.storage.v_in_k; }
bool IsBackward(const Case& c) { return c.backward; }
bool HasKeyLists(const Case& c) { return c.indices != KeyLists::kNone; }
bool HasMask(const Case& c) { return c.mask != MaskKind::kNone; }
bool IsAdditive(const Case& c) { return c.mask == MaskKind::kAdditive; }
bool IsPaged(const Case& c) { return c.storage.form == Form::kPaged; }
bool IsSparse(const Case& c) { return c.storage.form == Form::kSparse; }
bool HasCache(const Case& c) { return c.storage.form == Form::kDecode || c.storage.form == Form::kCache; }
bool HasBatchAxis(const Case& c) { return !IsPacked(c.storage.form); }
bool HasLengths(const Case& c) { return c.storage.form != Form::kDense; }
bool HasQueryLengths(const Case& c) { return HasLengths(c) && !HasCache(c); }

bool HasF32Scales(const Case& c) { return c.IsQuantized() && (BlockOf(c.kv_dtype) == 1 || c.q_dtype != Encoded::kNo); }

bool HasMaskSize(const Case& c) {
  return HasMask(c) && c.mask_pattern >= MaskPattern::kBand && c.mask_pattern <= MaskPattern::kDocuments;
}

bool HidesByAdding(const Case& c) {
  return IsAdditive(c) && c.mask_pattern != MaskPattern::kOpen && c.mask_pattern < MaskPattern::kBias;
}

bool HasUnusedSlots(const Case& c) {
  const bool ragged = !c.q_lens.empty() || !c.kv_lens.empty();
  return IsPaged(c) || c.storage.form == Form::kCache || c.storage.capacity > c.kv_len || c.storage.spare_keys > 0 ||
         (HasBatchAxis(c) && ragged);
}

bool MayHaveSpareKeys(const Case& c) {
  return c.storage.form == Form::kPacked || (c.storage.form == Form::kPadded && !HasMask(c));
}

bool HasSurplusQueries(const Case& c) {
  if (c.q_len > c.kv_len) return true;
  for (int64_t b = 0; b < std::ssize(c.kv_lens); ++b)
    if ((b < std::ssize(c.q_lens) ? c.q_lens[b] : c.q_len) > c.kv_lens[b]) return true;
  return false;
}

void SetRagged(Case& c, std::vector<int64_t>& lengths, int64_t& longest, bool ragged) {
  lengths.clear();
  if (!ragged) return;
  c.batch = std::max<int64_t>(c.batch, 2);
  longest = std::max<int64_t>(longest, 2);
  lengths = {longest, longest - 1};
}

// Short sequences get more keys, which costs no more than the longest does.
void SetSurplusQueries(Case& c, double surplus) {
  if (surplus != 0 && HasQueryLengths(c)) {  // In one sequence, and not the longest.
    SetRagged(c, c.kv_lens, c.kv_len, true);
    c.q_lens.clear();
    c.q_len = c.kv_len;
  } else if (surplus != 0) {
    c.q_len = c.kv_len + 1;
  }
  if (surplus != 0) return;
  if (c.q_len > c.kv_len) std::swap(c.q_len, c.kv_len);
  if (c.storage.form == Form::kDecode) c.kv_len = std::max<int64_t>(c.kv_len, 1);
  for (int64_t b = 0; b < std::ssize(c.kv_lens); ++b)
    c.kv_lens[b] = std::max(c.kv_lens[b], b < std::ssize(c.q_lens) ? std::min(c.q_lens[b], c.q_len) : c.q_len);
}

void SetPackedMask(Case& c, double masked) {
  if (masked == 0 || !HasMask(c)) c.mask = masked != 0 ? MaskKind::kBool : MaskKind::kNone;
}

bool IsEmpty(const Case& c) {
  const auto has_zero = [](const std::vector<int64_t>& lengths) { return std::ranges::count(lengths, 0) > 0; };
  return std::min({c.batch, c.q_heads, c.q_len, c.kv_len, c.head_dim, c.VDim()}) == 0 || has_zero(c.q_lens) ||
         has_zero(c.kv_lens);
}

void SetEmpty(Case& c, double empty) {
  if (empty != 0) {
    c.kv_len = 0;
    return;
  }
  for (int64_t* size : {&c.batch, &c.q_heads, &c.kv_heads, &c.q_len, &c.kv_len, &c.head_dim, &c.v_dim}) {
    if (*size == 0) *size = 1;
  }
  std::ranges::replace(c.q_lens, 0, 1);
  std::ranges::replace(c.kv_lens, 0, 1);
}

void SetLargeScores(Case& c, double large) {
  if (large != 0) {
    c.score_gain = 16;
    return;
  }
  while (ScoreBound(c) > kLargeScore && c.score_gain > -16) --c.score_gain;
  if (ScoreBound(c) > kLargeScore) c.options.scale.reset();
}

// The largest gain that keeps the scores within `bound`.
void SetScoreBound(Case& c, double bound) {
  for (c.score_gain = 40; ScoreBound(c) > bound && c.score_gain > -16;) --c.score_gain;
}

void SetWindow(Case& c, double window) {
  c.options.window_left = window != 0 ? c.kv_len / 3 : -1;
  c.options.window_right = -1;
}

void SetEarlierCalls(Case& c, double earlier) {
  c.before.clear();
  c.steps.clear();
  if (earlier != 0) c.before.push_back(Case(c));
}

std::vector<std::string> EncodingNames(int count) {
  std::vector<std::string> names = {"same"};
  for (int n = 1; n < count; ++n) names.emplace_back(EncodingOf(static_cast<Encoded>(n)).name);
  return names;
}

std::vector<std::string> AxisSets() {
  std::vector<std::string> sets = {"none"};
  for (int bits = 1; bits < 16; ++bits) {
    sets.emplace_back();
    for (int axis = 0; axis < 4; ++axis) sets.back().append((bits >> axis) & 1, "bhqk"[axis]);
  }
  return sets;
}

constexpr Condition kMasked = {HasMask, "a mask"}, kSparse = {IsSparse, "form sparse"},
                    kPaged = {IsPaged, "form paged"};
constexpr Condition kUnrecorded = {HasPatterns, "a case with no recording"};
constexpr Condition kOwnValues = {HasOwnValues, "a case with no recording, whose shared_buffer is not same"};
constexpr Condition kPatternedV = {[](const Case& c) { return HasOwnValues(c) && HasOwnV(c); },
                                   "a case with no recording and no v_in_k, whose shared_buffer is not same"};
constexpr Condition kBatched = {HasBatchAxis, "a form that is neither packed nor paged"};

#define FOLLOWS(member) .follows = [](const Case& c) { return static_cast<double>(c.member); }

// clang-format off
std::vector<Field> ShapeFields() {
  return {
      {.name = "dtype", MEMBER(c.dtype), .flags = kPlain | kReported, .words = {"f32", "f16", "bf16"}},
      {.name = "batch", MEMBER(c.batch), .flags = kPlain | kSize, .max = kLength},
      {.name = "q_heads", MEMBER(c.q_heads), .flags = kPlain | kSize, .max = kLength},
      {.name = "kv_heads", MEMBER(c.kv_heads), .flags = kPlain | kSize, .max = kLength, FOLLOWS(q_heads)},
      {.name = "q_len", MEMBER(c.q_len), .flags = kPlain | kSize, .max = kLength},
      {.name = "kv_len", MEMBER(c.kv_len), .flags = kPlain | kSize, .max = kLength},
      {.name = "head_dim", MEMBER(c.head_dim), .flags = kPlain | kSize, .max = limits::kHeadDim},
      {.name = "v_dim", GET(c.VDim()), .set = [](Case& c, double x) { c.v_dim = static_cast<int64_t>(x); },
       .flags = kSize, .max = limits::kHeadDim, FOLLOWS(head_dim)},
  };
}

std::vector<Field> MaskFields() {
  return {
      {.name = "mask", MEMBER(c.mask), .flags = kOptIn | kReported, .words = {"none", "bool", "additive"}},
      {.name = "mask_dtype", MEMBER(c.mask_dtype), .flags = kOptIn, .words = {"same", "f32", "f16"},
       .when = {IsAdditive, "an additive mask"}},
      {.name = "mask_pattern", MEMBER(c.mask_pattern), .flags = kPattern,
       .words = {"open", "random", "sparse", "causal", "band", "hide_last", "hide_first", "documents", "hidden_row",
                 "chain", "tree", "bias", "constant"},
       .when = {[](const Case& c) { return HasMask(c) && HasPatterns(c); },
                "a mask (an additive one for bias and constant) and no recording"}},
      {.name = "mask_size", MEMBER(c.mask_size), .flags = kPattern, .min = 1, .max = kLength,
       .when = {HasMaskSize, "a mask_pattern of band, hide_last, hide_first or documents"}},
      {.name = "mask_hidden", MEMBER(c.mask_hidden), .words = {"-inf", "-1e4", "lowest"},
       .when = {HidesByAdding, "an additive mask whose pattern hides keys"}},
      {.name = "mask_broadcast", MEMBER(c.mask_broadcast), .flags = kOptIn, .words = AxisSets(), .when = kMasked},
      {.name = "mask_expand", MEMBER(c.storage.mask_expand), .flags = kOptIn, .words = {"no", "yes"},
       .when = {[](const Case& c) { return HasMask(c) && c.mask_broadcast != 0; }, "mask_broadcast"},
       .phrase = "a mask broadcast by stride 0", .feature = "strides"},
      {.name = "block_q", MEMBER(c.block_q), .flags = kSize, .min = 1, .max = kLength, .when = kSparse},
      {.name = "block_k", MEMBER(c.block_k), .flags = kSize, .min = 1, .max = kLength,
       .when = {IsSparse, "form sparse and fewer than 65535 key blocks"}},
      {.name = "frame", MEMBER(c.edge_blocks), .max = kLength, .when = kSparse},
      {.name = "sparsity", MEMBER(c.sparsity), .flags = kReal | kPattern, .max = 1, .when = kSparse},
      {.name = "indices", MEMBER(c.indices), .flags = kOptIn | kReported, .words = {"none", "full", "mixed"},
       .when = {[](const Case& c) { return !IsSparse(c); }, "a form other than sparse"}},
      {.name = "top_k", MEMBER(c.top_k), .flags = kSize, .min = 1, .max = kLength, .when = {HasKeyLists, "indices"}},
      {.name = "alibi", MEMBER(c.alibi), .flags = kOptIn | kReported, .words = {"none", "usual", "unequal", "per_sequence"}},
      {.name = "sinks", MEMBER(c.sinks), .flags = kOptIn | kReported, .words = {"none", "near", "above", "below", "precise"}},
  };
}

std::vector<Field> EncodingFields() {
  constexpr Condition kQuantized = {[](const Case& c) { return c.IsQuantized(); }, "a kv_dtype"};
  return {
      {.name = "kv_dtype", MEMBER(c.kv_dtype), .flags = kOptIn | kReported, .words = EncodingNames(kEncodedCount)},
      {.name = "q_dtype", MEMBER(c.q_dtype), .flags = kOptIn | kReported, .words = EncodingNames(3), .when = kQuantized},
      {.name = "scales_per", MEMBER(c.scales_per), .flags = kOptIn | kReported, .words = {"tensor", "head", "token"},
       .when = {HasF32Scales, "a kv_dtype of e4m3, e5m2 or i8, or a q_dtype"}},
      {.name = "codes", MEMBER(c.codes), .flags = kPattern, .words = {"full", "varied", "small", "clipped"},
       .when = kQuantized},
  };
}

std::vector<Field> ValueFields() {
  return {
      {.name = "seed", MEMBER(c.seed), .flags = kPlain | kPattern, .max = kMaxSeed},
      {.name = "scores", MEMBER(c.scores), .flags = kPattern,
       .words = {"normal", "constant", "needle_first", "needle_last", "needle_at", "needle_diagonal", "needle_edges",
                 "needle_random", "ramp_up", "ramp_down", "two_level", "sink", "negative", "offset", "outlier",
                 "uniform", "uniform_signed", "uniform_wide", "needle_pairs"},
       .when = kOwnValues},
      {.name = "score_gain", MEMBER(c.score_gain), .min = -16, .max = 40, .when = kUnrecorded},
      {.name = "needle", MEMBER(c.needle), .flags = kPattern, .min = -kLength, .max = kLength,
       .when = {[](const Case& c) { return c.scores == Scores::kNeedleAt || c.scores == Scores::kNeedleDiagonal; },
                "scores of needle_diagonal, or of needle_at and a key below kv_len"}},
      {.name = "values", MEMBER(c.values), .flags = kPattern,
       .words = {"normal", "one_hot", "constant", "large_mean", "by_level", "uniform", "uniform_signed", "uniform_wide",
                 "mirrored"},
       .when = kPatternedV},
      {.name = "value_gain", MEMBER(c.value_gain), .min = -40, .max = 30, .when = kPatternedV},
      {.name = "nan_q", MEMBER(c.nan_q), .words = {"none", "one", "all"}, .when = kOwnValues, .phrase = "NaN in Q"},
  };
}

template <Placement Storage::* kTensor>
std::vector<Field> PlacementFields(const std::string& name, Condition when = {}) {
  return {
      {.name = name + "_strides", MEMBER((c.storage.*kTensor).strides), .flags = kOptIn | (name == "q" ? kReported : 0),
       .words = {"contiguous", "transposed", "padded", "padded_odd", "inner", "far", "farther"}, .when = when,
       .feature = "strides"},
      {.name = name + "_offset", MEMBER((c.storage.*kTensor).offset), .flags = kOptIn | kChoice, .max = 7, .when = when,
       .feature = "offset"},
  };
}

// Autograd decides the strides of `dout`, so no kernel has to opt in to them.
std::vector<Field> BackwardFields() {
  constexpr Condition kBackward = {IsBackward, "backward yes"};
  std::vector<Field> rows = PlacementFields<&Storage::dout>(
      "dout", {[](const Case& c) { return c.backward && !c.storage.dout_expand; }, "backward yes, and dout_expand no"});
  rows[0].flags &= ~kOptIn;
  rows.insert(rows.end(), {
      {.name = "backward", MEMBER(c.backward), .flags = kOptIn, .words = {"no", "yes"},
       .when = {nullptr, "a valid case in form dense, padded, packed or sparse, with no kv_dtype and no v_in_k"},
       .phrase = "the backward pass"},
      {.name = "dout", MEMBER(c.dout), .flags = kPattern,
       .words = {"normal", "ones", "first_row", "last_row", "edge_row", "one_hot"}, .when = kBackward},
      {.name = "dout_gain", MEMBER(c.dout_gain), .min = -40, .max = 30, .when = kBackward},
      {.name = "dout_expand", MEMBER(c.storage.dout_expand), .words = {"no", "yes"},
       .when = {[](const Case& c) { return c.backward && c.dout == Dout::kOnes && (!HasBatchAxis(c) || c.q_lens.empty()); },
                "dout ones, and no padded queries"},
       .phrase = "dout broadcast by stride 0", .feature = "strides"},
  });
  return rows;
}

std::vector<Field> StorageFields() {
  return {
      {.name = "form", MEMBER(c.storage.form), .flags = kOptIn | kReported,
       .words = {"dense", "padded", "decode", "cache", "packed", "paged", "sparse"}},
      {.name = "layout", MEMBER(c.storage.layout), .flags = kOptIn, .words = {"BHSD", "BSHD", "BSH"}, .when = kBatched,
       .feature = "strides"},
      {.name = "kv_shared", MEMBER(c.storage.kv_shared), .flags = kOptIn, .words = {"none", "heads", "batch", "both"},
       .when = {[](const Case& c) { return !HasLengths(c) || IsPaged(c); }, "form dense, or form paged for batch"},
       .feature = "strides"},
      {.name = "shared_buffer", MEMBER(c.storage.shared_buffer), .flags = kOptIn | kReported,
       .words = {"none", "kv", "qkv", "same"},
       .when = {nullptr, "a valid case with no zero size, and no strides, offsets or stride 0 in the tensors that share; "
                         "for qkv and same, no kv_dtype; for same, no cache or recording, and Q, K and V of one shape"},
       .feature = "strides"},
      {.name = "v_in_k", MEMBER(c.storage.v_in_k), .flags = kOptIn | kReported, .words = {"no", "yes"},
       .when = {nullptr, "a v_dim of at most head_dim, no shared_buffer, and no invalid kv_mismatch"},
       .phrase = "V inside K"},
      {.name = "spare_keys", MEMBER(c.storage.spare_keys), .flags = kOptIn | kReported, .max = kLength,
       .when = {MayHaveSpareKeys, "form packed, or form padded and no mask"}, .phrase = "spare rows in K and V"},
      {.name = "spare_seqlen", MEMBER(c.storage.spare_seqlen), .flags = kOptIn | kReported, .max = kLength,
       .when = {[](const Case& c) { return IsPacked(c.storage.form) && !HasMask(c); }, "form packed or paged, and no mask"},
       .phrase = "a max_seqlen above the longest length"},
      {.name = "freed_pages", MEMBER(c.storage.freed_pages), .flags = kOptIn | kReported, .words = {"no", "yes"},
       .when = {[](const Case& c) { return IsPaged(c) && (c.options.window_left >= 0 || c.options.chunk > 0); },
                "form paged, and a window_left or a chunk"},
       .phrase = "freed pages behind the window"},
      {.name = "capacity", GET(c.storage.capacity > 0 ? c.storage.capacity : c.kv_len),
       .set = [](Case& c, double x) { c.storage.capacity = static_cast<int64_t>(x); }, .flags = kSize, .max = kLength,
       .when = {HasCache, "form decode or cache, and to be below kv_len exactly if invalid is past_capacity"},
       FOLLOWS(kv_len)},
      {.name = "page_size", MEMBER(c.storage.page_size), .flags = kSize, .min = 1, .max = limits::kPageSize, .when = kPaged},
      {.name = "page_order", MEMBER(c.storage.page_order), .flags = kReported, .words = {"in_order", "shuffled", "far"},
       .when = kPaged},
      {.name = "fill", MEMBER(c.storage.fill), .words = {"loud", "nan"},
       .when = {HasUnusedSlots, "unused cache slots, page tails or padding"}, .phrase = "NaN in unused slots"},
      {.name = "invalid", MEMBER(c.storage.invalid), .flags = kOptIn | kReported,
       .words = {"none", "kv_mismatch", "heads", "past_capacity"},
       .when = {nullptr, "no zero size; form dense for kv_mismatch and heads; kv_heads that do not divide q_heads for "
                         "heads; form decode or cache and a capacity below kv_len for past_capacity"}},
  };
}

std::vector<Field> DerivedFields() {
  const std::vector<std::string> answers = {"no", "yes"};
  constexpr int kFeature = kDerived | kOptIn | kReported;
  return {
      {.name = "grouped", GET(c.kv_heads != c.q_heads),
       .set = [](Case& c, double x) { c.q_heads = c.kv_heads * (x != 0 ? 2 : 1); },
       .flags = kFeature, .words = answers, .phrase = "grouped heads"},
      {.name = "group", GET(c.kv_heads > 0 ? c.q_heads / c.kv_heads : 1),
       .set = [](Case& c, double x) { c.q_heads = c.kv_heads * static_cast<int64_t>(x); }, .flags = kDerived | kRedundant,
       .min = 1, .max = kLength},
      {.name = "own_v_dim", GET(c.VDim() != c.head_dim),
       .set = [](Case& c, double x) { c.v_dim = x != 0 ? 2 * c.head_dim + (c.head_dim == 0) : -1; },
       .flags = kFeature, .words = answers, .phrase = "V with its own head size"},
      {.name = "window", GET(c.options.HasWindow()), .set = SetWindow, .flags = kFeature, .words = answers,
       .phrase = "a window"},
      {.name = "packed_mask", GET(HasMask(c) && !HasBatchAxis(c)), .set = SetPackedMask, .flags = kFeature | kRedundant,
       .words = answers, .when = {[](const Case& c) { return !HasBatchAxis(c); }}},
      {.name = "surplus_queries", GET(HasSurplusQueries(c)), .set = SetSurplusQueries, .flags = kDerived | kRedundant | kPattern,
       .words = answers},
      {.name = "empty", GET(IsEmpty(c)), .set = SetEmpty, .flags = kFeature, .words = answers, .phrase = "a zero size"},
      {.name = "ragged_q", GET(!c.q_lens.empty()), .set = [](Case& c, double x) { SetRagged(c, c.q_lens, c.q_len, x != 0); },
       .flags = kDerived, .words = answers, .when = {HasQueryLengths}, .phrase = "unequal query lengths",
       .feature = "ragged"},
      {.name = "ragged_kv", GET(!c.kv_lens.empty()),
       .set = [](Case& c, double x) { SetRagged(c, c.kv_lens, c.kv_len, x != 0); },
       .flags = kDerived, .words = answers, .when = {HasLengths}, .phrase = "unequal key lengths", .feature = "ragged"},
      {.name = "recorded", GET(c.recording != 0), .set = [](Case& c, double x) { c.recording = x != 0 ? c.recording : 0; },
       .flags = kDerived, .words = answers, .phrase = "the recorded values"},
      {.name = "large_scores", GET(ScoreBound(c) > kLargeScore), .set = SetLargeScores,
       .flags = kDerived | kRedundant | kPattern, .words = answers},
      {.name = "score_bound", GET(std::floor(std::min(ScoreBound(c), kMaxSeed))), .set = SetScoreBound,
       .flags = kDerived | kRedundant, .max = kMaxSeed, .when = kUnrecorded},
      {.name = "start_pos", GET(c.kv_len - c.q_len),
       .set = [](Case& c, double x) { c.kv_len = c.q_len + static_cast<int64_t>(x); }, .flags = kDerived | kRedundant,
       .max = kLength, .when = {[](const Case& c) { return c.storage.form == Form::kCache; }, "form cache"}},
      {.name = "earlier_calls", GET(!c.before.empty() || !c.steps.empty()), .set = SetEarlierCalls,
       .flags = kDerived | kRedundant, .words = answers, .phrase = "an earlier call"},
  };
}
// clang-format on

}  // namespace

std::vector<Field> Completed(std::vector<Field> rows) {
  for (Field& field : rows) {
    field.simplest = field.get({});
    if (field.words.empty()) continue;
    field.max = static_cast<double>(field.words.size() - 1);
    field.flags |= kChoice;
  }
  std::ranges::sort(rows, {}, &Field::name);
  return rows;
}

std::span<const Field> Fields() {
  static const std::vector<Field> kFields = [] {
    std::vector<Field> rows(OptionFields().begin(), OptionFields().end());
    for (const std::vector<Field>& more :
         {ShapeFields(), MaskFields(), EncodingFields(), ValueFields(), StorageFields(), BackwardFields(),
          DerivedFields(), PlacementFields<&Storage::q>("q"), PlacementFields<&Storage::k>("k"),
          PlacementFields<&Storage::v>("v", {HasOwnV, "v_in_k no"}), PlacementFields<&Storage::out>("out"),
          PlacementFields<&Storage::mask>("mask", kMasked)}) {
      rows.insert(rows.end(), more.begin(), more.end());
    }
    return Completed(rows);
  }();
  return kFields;
}

}  // namespace attnfuzz
