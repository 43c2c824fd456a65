// The table behind Fields(): a row for each field of a case.
#include <algorithm>
#include <cmath>
#include <limits>

#include "base/limits.h"
#include "cases/recipe/fields.h"
#include "cases/values/patterns.h"

namespace attnfuzz {
namespace {

constexpr double kMaxSeed = 0x1p53 - 1, kLargeScore = 1e4;
constexpr double kAbsent = std::numeric_limits<double>::quiet_NaN();

// The accessors of a member that is a number, a bool or an enum.
#define MEMBER(member)                                                                      \
  .get = [](const Case& c) { return static_cast<double>(static_cast<int64_t>(c.member)); }, \
  .set = [](Case& c, double x) { c.member = static_cast<decltype(c.member)>(static_cast<int64_t>(x)); }

bool HasPatterns(const Case& c) { return c.recording == 0; }
bool HasMask(const Case& c) { return c.mask != MaskKind::kNone; }
bool IsAdditive(const Case& c) { return c.mask == MaskKind::kAdditive; }
bool IsPaged(const Case& c) { return c.storage.form == Form::kPaged; }
bool IsSparse(const Case& c) { return c.storage.form == Form::kSparse; }
bool HasCache(const Case& c) { return c.storage.form == Form::kDecode || c.storage.form == Form::kCache; }
bool HasBatchAxis(const Case& c) { return !IsPacked(c.storage.form); }
bool HasLengths(const Case& c) { return c.storage.form != Form::kDense; }
bool HasQueryLengths(const Case& c) { return HasLengths(c) && !HasCache(c); }

bool HasUnusedSlots(const Case& c) {
  const bool ragged = !c.q_lens.empty() || !c.kv_lens.empty();
  return IsPaged(c) || c.storage.form == Form::kCache || c.storage.capacity > c.kv_len || (HasBatchAxis(c) && ragged);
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

void SetRagged(Case& c, std::vector<int64_t>& lengths, int64_t& longest, bool ragged) {
  lengths.clear();
  if (!ragged) return;
  c.batch = std::max<int64_t>(c.batch, 2);
  longest = std::max<int64_t>(longest, 2);
  lengths = {longest, longest - 1};
}

void SetLargeScores(Case& c, double large) {
  if (large != 0) {
    c.score_gain = 16;
    return;
  }
  while (ScoreBound(c) > kLargeScore && c.score_gain > -16) --c.score_gain;
  if (ScoreBound(c) > kLargeScore) c.scale.reset();
}

// The largest gain that keeps the scores within `bound`.
void SetScoreBound(Case& c, double bound) {
  for (c.score_gain = 40; ScoreBound(c) > bound && c.score_gain > -16;) --c.score_gain;
}

void AddShapeFields(std::vector<Field>& fields) {
  using enum Field::Flags;
  fields.insert(
      fields.end(),
      {
          {.name = "dtype", MEMBER(dtype), .flags = kPlain, .words = {"f32", "f16", "bf16"}},
          {.name = "batch", MEMBER(batch), .flags = kPlain, .max = limits::kLength},
          {.name = "q_heads", MEMBER(q_heads), .flags = kPlain, .max = limits::kLength},
          {.name = "kv_heads",
           MEMBER(kv_heads),
           .flags = kPlain,
           .max = limits::kLength,
           .follows = [](const Case& c) { return static_cast<double>(c.q_heads); }},
          {.name = "q_len", MEMBER(q_len), .flags = kPlain, .max = limits::kLength},
          {.name = "kv_len", MEMBER(kv_len), .flags = kPlain, .max = limits::kLength},
          {.name = "head_dim", MEMBER(head_dim), .flags = kPlain, .max = limits::kHeadDim},
          {.name = "v_dim",
           .get = [](const Case& c) { return static_cast<double>(c.VDim()); },
           .set = [](Case& c, double x) { c.v_dim = static_cast<int64_t>(x); },
           .max = limits::kHeadDim,
           .follows = [](const Case& c) { return static_cast<double>(c.head_dim); }},
          {.name = "scale",
           .get = [](const Case& c) { return c.scale ? *c.scale : kAbsent; },
           .set = [](Case& c, double x) { c.scale = std::isnan(x) ? std::nullopt : std::optional<float>(x + 0.0); },
           .flags = kPlain | kOptIn | kReal,
           .min = -0x1p64,
           .max = 0x1p64},
      });
}

void AddVisibilityFields(std::vector<Field>& fields) {
  using enum Field::Flags;
  std::vector<std::string> axes = {"none"};
  for (int bits = 1; bits < 16; ++bits) {
    axes.emplace_back();
    for (int axis = 0; axis < 4; ++axis) axes.back().append((bits >> axis) & 1, "bhqk"[axis]);
  }
  fields.insert(
      fields.end(),
      {
          {.name = "causal", MEMBER(causal), .flags = kPlain | kOptIn, .words = {"none", "top_left", "bottom_right"}},
          {.name = "window_left", MEMBER(window_left), .min = -1, .max = limits::kLength},
          {.name = "window_right",
           MEMBER(window_right),
           .min = -1,
           .max = limits::kLength,
           .applies = [](const Case& c) { return c.causal == Causal::kNone; },
           .needs = "causal none"},
          {.name = "window_align",
           .get = [](const Case& c) { return c.window_align == Causal::kTopLeft ? 1.0 : 0.0; },
           .set = [](Case& c, double x) { c.window_align = x != 0 ? Causal::kTopLeft : Causal::kBottomRight; },
           .words = {"bottom_right", "top_left"},
           .applies = [](const Case& c) { return c.HasWindow() && c.causal == Causal::kNone; },
           .needs = "a window and causal none"},
          {.name = "mask",
           MEMBER(mask),
           .flags = kOptIn,
           .words = {"none", "bool", "additive"},
           .applies = HasBatchAxis,
           .needs = "a form that is neither packed nor paged"},
          {.name = "mask_dtype",
           MEMBER(mask_dtype),
           .flags = kOptIn,
           .words = {"same", "f32", "f16"},
           .applies = IsAdditive,
           .needs = "an additive mask"},
          {.name = "mask_pattern",
           MEMBER(mask_pattern),
           .words = {"open", "random", "sparse", "causal", "band", "hide_last", "hide_first", "documents", "hidden_row",
                     "bias", "constant"},
           .applies = [](const Case& c) { return HasMask(c) && HasPatterns(c); },
           .needs = "a mask (an additive one for bias and constant) and no recording"},
          {.name = "mask_size",
           MEMBER(mask_size),
           .min = 1,
           .max = limits::kLength,
           .applies =
               [](const Case& c) {
                 return HasMask(c) && c.mask_pattern >= MaskPattern::kBand && c.mask_pattern <= MaskPattern::kDocuments;
               },
           .needs = "a mask_pattern of band, hide_last, hide_first or documents"},
          {.name = "mask_hidden",
           MEMBER(mask_hidden),
           .words = {"-inf", "-1e4", "lowest"},
           .applies =
               [](const Case& c) {
                 return IsAdditive(c) && c.mask_pattern != MaskPattern::kOpen && c.mask_pattern < MaskPattern::kBias;
               },
           .needs = "an additive mask whose pattern hides keys"},
          {.name = "mask_broadcast",
           MEMBER(mask_broadcast),
           .flags = kOptIn,
           .words = axes,
           .applies = HasMask,
           .needs = "a mask"},
          {.name = "mask_expand",
           MEMBER(storage.mask_expand),
           .flags = kOptIn,
           .words = {"no", "yes"},
           .applies = [](const Case& c) { return HasMask(c) && c.mask_broadcast != 0; },
           .needs = "mask_broadcast"},
          {.name = "block_q",
           MEMBER(block_q),
           .min = 1,
           .max = limits::kLength,
           .applies = IsSparse,
           .needs = "form sparse"},
          {.name = "block_k",
           MEMBER(block_k),
           .min = 1,
           .max = limits::kLength,
           .applies = IsSparse,
           .needs = "form sparse and fewer than 65535 key blocks"},
          {.name = "frame", MEMBER(edge_blocks), .max = limits::kLength, .applies = IsSparse, .needs = "form sparse"},
          {.name = "sparsity",
           .get = [](const Case& c) { return c.sparsity; },
           .set = [](Case& c, double x) { c.sparsity = x + 0.0; },
           .flags = kReal,
           .max = 1,
           .applies = IsSparse,
           .needs = "form sparse"},
      });
}

void AddValueFields(std::vector<Field>& fields) {
  fields.insert(
      fields.end(),
      {
          {.name = "seed", MEMBER(seed), .flags = Field::kPlain, .max = kMaxSeed},
          {.name = "scores",
           MEMBER(scores),
           .words = {"normal", "constant", "needle_first", "needle_last", "needle_at", "needle_diagonal",
                     "needle_edges", "needle_random", "ramp_up", "ramp_down", "two_level", "sink", "negative", "offset",
                     "outlier", "uniform", "uniform_signed", "uniform_wide"},
           .applies = HasPatterns,
           .needs = "a case with no recording"},
          {.name = "score_gain",
           MEMBER(score_gain),
           .min = -16,
           .max = 40,
           .applies = HasPatterns,
           .needs = "a case with no recording"},
          {.name = "needle",
           MEMBER(needle),
           .min = -limits::kLength,
           .max = limits::kLength,
           .applies =
               [](const Case& c) { return c.scores == Scores::kNeedleAt || c.scores == Scores::kNeedleDiagonal; },
           .needs = "scores of needle_diagonal, or of needle_at and a key below kv_len"},
          {.name = "values",
           MEMBER(values),
           .words = {"normal", "one_hot", "constant", "large_mean", "by_level", "uniform", "uniform_signed",
                     "uniform_wide"},
           .applies = HasPatterns,
           .needs = "a case with no recording"},
          {.name = "value_gain",
           MEMBER(value_gain),
           .min = -40,
           .max = 30,
           .applies = HasPatterns,
           .needs = "a case with no recording"},
          {.name = "nan_q",
           MEMBER(nan_q),
           .words = {"none", "one", "all"},
           .applies = HasPatterns,
           .needs = "a case with no recording"},
      });
}

void AddStorageFields(std::vector<Field>& fields) {
  using enum Field::Flags;
  const std::vector<std::string> strides = {"contiguous", "transposed", "padded", "padded_odd",
                                            "inner",      "far",        "farther"};
  fields.insert(
      fields.end(),
      {
          {.name = "form",
           MEMBER(storage.form),
           .flags = kOptIn,
           .words = {"dense", "padded", "decode", "cache", "packed", "paged", "sparse"}},
          {.name = "layout",
           MEMBER(storage.layout),
           .flags = kOptIn,
           .words = {"BHSD", "BSHD", "BSH"},
           .applies = HasBatchAxis,
           .needs = "a form that is neither packed nor paged"},
          {.name = "q_strides", MEMBER(storage.q.strides), .flags = kOptIn, .words = strides},
          {.name = "k_strides", MEMBER(storage.k.strides), .flags = kOptIn, .words = strides},
          {.name = "v_strides", MEMBER(storage.v.strides), .flags = kOptIn, .words = strides},
          {.name = "out_strides", MEMBER(storage.out.strides), .flags = kOptIn, .words = strides},
          {.name = "mask_strides",
           MEMBER(storage.mask.strides),
           .flags = kOptIn,
           .words = strides,
           .applies = HasMask,
           .needs = "a mask"},
          {.name = "q_offset", MEMBER(storage.q.offset), .flags = kOptIn, .max = 7},
          {.name = "k_offset", MEMBER(storage.k.offset), .flags = kOptIn, .max = 7},
          {.name = "v_offset", MEMBER(storage.v.offset), .flags = kOptIn, .max = 7},
          {.name = "out_offset", MEMBER(storage.out.offset), .flags = kOptIn, .max = 7},
          {.name = "mask_offset",
           MEMBER(storage.mask.offset),
           .flags = kOptIn,
           .max = 7,
           .applies = HasMask,
           .needs = "a mask"},
          {.name = "kv_shared",
           MEMBER(storage.kv_shared),
           .flags = kOptIn,
           .words = {"none", "heads", "batch", "both"},
           .applies = [](const Case& c) { return c.storage.form == Form::kDense || IsPaged(c); },
           .needs = "form dense, or form paged for batch"},
          {.name = "capacity",
           .get =
               [](const Case& c) {
                 return static_cast<double>(c.storage.capacity > 0 ? c.storage.capacity : c.kv_len);
               },
           .set = [](Case& c, double x) { c.storage.capacity = static_cast<int64_t>(x); },
           .max = limits::kLength,
           .applies = HasCache,
           .needs = "form decode or cache, and to be below kv_len exactly if invalid is past_capacity",
           .follows = [](const Case& c) { return static_cast<double>(c.kv_len); }},
          {.name = "page_size",
           MEMBER(storage.page_size),
           .min = 1,
           .max = limits::kPageSize,
           .applies = IsPaged,
           .needs = "form paged"},
          {.name = "page_order",
           MEMBER(storage.page_order),
           .words = {"in_order", "shuffled", "far"},
           .applies = IsPaged,
           .needs = "form paged"},
          {.name = "fill",
           MEMBER(storage.fill),
           .words = {"loud", "nan"},
           .applies = HasUnusedSlots,
           .needs = "unused cache slots, page tails or padding"},
          {.name = "invalid",
           MEMBER(storage.invalid),
           .flags = kOptIn,
           .words = {"none", "kv_mismatch", "heads", "past_capacity"},
           .needs =
               "no zero size; form dense for kv_mismatch and heads; kv_heads that do not divide q_heads for heads; "
               "form decode or cache and a capacity below kv_len for past_capacity"},
      });
}

void AddDerivedFields(std::vector<Field>& fields) {
  using enum Field::Flags;
  const std::vector<std::string> answers = {"no", "yes"};
  fields.insert(fields.end(),
                {
                    {.name = "grouped",
                     .get = [](const Case& c) -> double { return c.kv_heads != c.q_heads; },
                     .set = [](Case& c, double x) { c.q_heads = c.kv_heads * (x != 0 ? 2 : 1); },
                     .flags = kDerived | kOptIn,
                     .words = answers},
                    {.name = "own_v_dim",
                     .get = [](const Case& c) -> double { return c.VDim() != c.head_dim; },
                     .set = [](Case& c, double x) { c.v_dim = x != 0 ? 2 * c.head_dim + (c.head_dim == 0) : -1; },
                     .flags = kDerived | kOptIn,
                     .words = answers},
                    {.name = "window",
                     .get = [](const Case& c) -> double { return c.HasWindow(); },
                     .set = [](Case& c, double x) { c.window_left = x != 0 ? c.kv_len / 3 : -1, c.window_right = -1; },
                     .flags = kDerived | kOptIn,
                     .words = answers},
                    {.name = "empty",
                     .get = [](const Case& c) -> double { return IsEmpty(c); },
                     .set = SetEmpty,
                     .flags = kDerived | kOptIn,
                     .words = answers},
                    {.name = "ragged_q",
                     .get = [](const Case& c) -> double { return !c.q_lens.empty(); },
                     .set = [](Case& c, double x) { SetRagged(c, c.q_lens, c.q_len, x != 0); },
                     .flags = kDerived,
                     .words = answers,
                     .applies = HasQueryLengths},
                    {.name = "ragged_kv",
                     .get = [](const Case& c) -> double { return !c.kv_lens.empty(); },
                     .set = [](Case& c, double x) { SetRagged(c, c.kv_lens, c.kv_len, x != 0); },
                     .flags = kDerived,
                     .words = answers,
                     .applies = HasLengths},
                    {.name = "recorded",
                     .get = [](const Case& c) -> double { return c.recording != 0; },
                     .set = [](Case& c, double x) { c.recording = x != 0 ? c.recording : 0; },
                     .flags = kDerived,
                     .words = answers},
                    {.name = "large_scores",
                     .get = [](const Case& c) -> double { return ScoreBound(c) > kLargeScore; },
                     .set = SetLargeScores,
                     .flags = kDerived,
                     .words = answers},
                    {.name = "score_bound",
                     .get = [](const Case& c) { return std::floor(std::min(ScoreBound(c), kMaxSeed)); },
                     .set = SetScoreBound,
                     .flags = kDerived,
                     .max = kMaxSeed,
                     .applies = HasPatterns},
                    {.name = "start_pos",
                     .get = [](const Case& c) { return static_cast<double>(c.kv_len - c.q_len); },
                     .set = [](Case& c, double x) { c.kv_len = c.q_len + static_cast<int64_t>(x); },
                     .flags = kDerived,
                     .max = limits::kLength,
                     .applies = [](const Case& c) { return c.storage.form == Form::kCache; },
                     .needs = "form cache"},
                    {.name = "earlier_calls",
                     .get = [](const Case& c) -> double { return !c.before.empty() || !c.steps.empty(); },
                     .set =
                         [](Case& c, double x) {
                           c.before.clear(), c.steps.clear();
                           if (x != 0) c.before.push_back(Case(c));
                         },
                     .flags = kDerived,
                     .words = answers},
                });
}

}  // namespace

std::span<const Field> Fields() {
  static const std::vector<Field> kFields = [] {
    std::vector<Field> fields;
    for (const auto add : {AddShapeFields, AddVisibilityFields, AddValueFields, AddStorageFields, AddDerivedFields}) {
      add(fields);
    }
    for (Field& field : fields) {
      if (!field.words.empty()) field.max = static_cast<double>(field.words.size() - 1);
    }
    std::ranges::sort(fields, {}, &Field::name);
    return fields;
  }();
  return kFields;
}

}  // namespace attnfuzz
