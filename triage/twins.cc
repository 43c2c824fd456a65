#include "triage/twins.h"

#include <algorithm>
#include <cmath>

#include "cases/values/patterns.h"

namespace attnfuzz {
namespace {

constexpr int kTradedOctaves = 6;
constexpr int64_t kGainPast1e4 = 7, kGainPastF16 = 10;  // Of Scores::kNegative.
constexpr int64_t kGainNear100 = 2;                     // Of a needle.

// The same products of dout and V, with the gain in one, in the other or in both.
std::vector<Case> WithGainMoved(const Case& c) {
  const bool is_mirrored = c.values == Values::kMirrored;
  const int64_t gain = c.value_gain + c.dout_gain + (is_mirrored ? kMirroredGain : 0);
  std::vector<Case> cases;
  for (const int64_t in_dout : {int64_t{0}, gain / 2, gain}) {
    if (gain == 0 || (in_dout != 0 && !c.backward)) break;
    Case& moved = cases.emplace_back(c);
    if (is_mirrored) moved.values = Values::kNormal;
    Steer(moved, GetField("value_gain"), static_cast<double>(gain - in_dout));
    Steer(moved, GetField("dout_gain"), static_cast<double>(in_dout));
  }
  return cases;
}

std::vector<Case> Respelled(const Case& c) {
  std::vector<Case> cases = WithGainMoved(c);
  if (c.VDim() != c.head_dim) {
    Case& same_width = cases.emplace_back(c);
    same_width.head_dim = c.VDim();
    same_width.v_dim = -1;
  }
  const auto by_product = [&](Scores scores, int64_t gain) {  // As low or as high as the bias makes them.
    Case& unmasked = cases.emplace_back(c);
    std::tie(unmasked.mask, unmasked.scores, unmasked.score_gain) = std::tuple(MaskKind::kNone, scores, gain);
  };
  if (c.mask == MaskKind::kAdditive && c.mask_hidden != MaskHidden::kInfinity)
    by_product(Scores::kNegative, c.mask_hidden == MaskHidden::kMinus1e4 ? kGainPast1e4 : kGainPastF16);
  if (c.mask == MaskKind::kAdditive && c.mask_pattern == MaskPattern::kConstant)
    by_product(Scores::kNeedleFirst, kGainNear100);
  if (c.options.scale.value_or(0) > 0) {  // The same products of a needle, or the same scores of normal values.
    const auto octaves = static_cast<int64_t>(std::round(std::log2(*c.options.scale * std::sqrt(c.head_dim + 0.01))));
    Case& unscaled = cases.emplace_back(c);
    unscaled.options.scale.reset();
    unscaled.score_gain = std::clamp<int64_t>(c.score_gain + std::abs(octaves), -16, 36);
  }
  if (c.batch * c.q_heads > 1 && c.q_heads == c.kv_heads && c.q_lens.empty() && c.kv_lens.empty()) {  // The same grid.
    for (const bool in_heads : {true, false}) {
      Case& flat = cases.emplace_back(c);
      flat.batch = in_heads ? 1 : c.batch * c.q_heads;
      flat.q_heads = flat.kv_heads = in_heads ? c.batch * c.q_heads : 1;
    }
  }
  if (c.kv_len >> kTradedOctaves > 1) {  // The same sum of values, from fewer keys.
    Case& shorter = cases.emplace_back(c);
    shorter.kv_len = (c.kv_len >> kTradedOctaves) + 1;
    shorter.value_gain = std::min<int64_t>(c.value_gain + kTradedOctaves, 30);
  }
  if (c.storage.freed_pages) {  // Either way, a sequence's pages do not follow each other.
    Case& shuffled = cases.emplace_back(c);
    shuffled.storage.page_order = PageOrder::kShuffled;
    shuffled.options.window_left = -1;
    shuffled.kv_len *= 4;
  }
  for (Case& other : cases) Normalize(other);
  return cases;
}

}  // namespace

std::vector<Case> FailingTwins(Kernel& kernel, const Case& c, const Result& failure) {
  if (!failure.message.empty() && failure.verdict != Verdict::kMemory) return {};
  std::vector<Case> twins;
  const auto add_if_it_fails = [&](Trial trial, bool in_the_same_place) {
    const std::optional<Case>& twin = trial.RestatedFor(kernel);
    if (!twin || *twin == c) return;
    const Result result = trial.Run(kernel).value();
    const bool has_moved = result.worst && failure.worst && result.worst->index != failure.worst->index;
    if (result.verdict == failure.verdict && !(in_the_same_place && has_moved)) Normalize(twins.emplace_back(*twin));
  };
  for (const Case& other : Respelled(c)) add_if_it_fails(Trial(other), false);
  if (c.storage.form == Form::kSparse || c.options.HasWindow() || c.options.chunk > 0 || c.indices != KeyLists::kNone)
    add_if_it_fails(Trial(c, Domain::Parse("form=dense,padded window=no chunk=0 indices=none")),
                    true);  // The same keys, hidden by a mask.
  return twins;
}

}  // namespace attnfuzz
