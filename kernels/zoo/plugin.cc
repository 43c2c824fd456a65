#include <string>
#include <utility>
#include <vector>

#include "kernels/zoo/variant.h"

namespace attnfuzz::kernel::zoo {
namespace {

// Name, faults, roundings, splits and keys in a tile, in the order of zoo.json.
std::vector<Variant> Variants() {
  using enum Fault;
  return {
#define FAULT(fault, name, ...) {name, {fault}, __VA_ARGS__},
#include "kernels/zoo/faults-inl.h"
      {"three_faults", {kEmptyRowDivides, kVTakesKStride, kLoneKeyDropped}},
      {"ok_plain", {}},
      {"ok_small_tiles", {}, 0, 1, 4},
      {"ok_backwards", {}, kBackwards | kRoundedWeights, 1, 32},
      {"ok_rounded_weights", {}, kRoundedWeights},
      {"ok_coarse_exp", {}, kCoarseExp | kRoundedWeights},
      {"ok_truncating", {}, kTruncating | kRoundedWeights},
      {"ok_merged", {}, 0, 3, 16},
      {"ok_prescale", {}, kPrescale | kRoundedWeights},
      {"ok_low_scores", {}, kLowScores | kRoundedWeights},
      {"ok_tf32", {}, kTf32},
      {"ok_split", {}, kRoundedSplits | kRoundedWeights, 4, 16},
      {"ok_rounded_sum", {}, kRoundedSum | kRoundedWeights},
      {"ok_low_lse", {}, kLowLse},
      {"ok_low_sums", {}, kLowSums},
      {"ok_alibi_by_position", {}, kAlibiByPosition | kRoundedWeights},
      {"ok_sink_last", {}, kSinkLast | kRoundedWeights, 2, 32},
      {"ok_tanh_by_exp", {}, kTanhByExp | kRoundedWeights},
      {"ok_fast_tanh", {}, kFastTanh | kRoundedWeights},
      {"ok_dequant", {}, kDequant | kRoundedWeights},
      {"ok_fp8_weights", {}, kFp8Weights},
      {"ok_int8_q", {}, kInt8Q},
      {"ok_power_of_two_scales", {}, kScalesArePowers | kRoundedWeights},
      {"ok_delta_from_output", {}, kHasBackward | kRoundedWeights},
      {"ok_ds_before_scale", {}, kHasBackward | kRoundedWeights | kDsBeforeScale | kRoundedHeads},
      {"ok_delta_from_weights", {}, kHasBackward | kRoundedWeights | kDeltaFromWeights | kRoundedHeads},
      {"ok_weights_before_scale",
       {},
       kHasBackward | kRoundedWeights | kDeltaFromWeights | kDsBeforeScale | kTruncating},
      {"ok_backward_prescale", {}, kHasBackward | kRoundedWeights | kDsBeforeScale | kPrescale},
      {"ok_backward_low_scores", {}, kHasBackward | kRoundedWeights | kDeltaFromWeights | kLowScores},
      {"ok_backward_tf32", {}, kHasBackward | kTf32},
      {"ok_backward_low_lse", {}, kHasBackward | kRoundedWeights | kLowLse},
      {"ok_low_gradient_sums", {}, kHasBackward | kRoundedWeights | kLowGradientSums},
  };
}

// No variant uses more than one.
const char* AllowanceOf(const Variant& variant) {
  constexpr std::pair<Rounding, const char*> kNames[] = {{kPrescale, "prescale"},
                                                         {kLowScores, "low-scores"},
                                                         {kTf32, "tf32"},
                                                         {kRoundedSplits, "split"},
                                                         {kRoundedSum, "rounded-sum"},
                                                         {kLowLse, "low-lse"},
                                                         {kLowSums, "low-sums"},
                                                         {kFastTanh, "fast-tanh"},
                                                         {kDequant, "dequant"},
                                                         {kFp8Weights, "fp8-weights"},
                                                         {kInt8Q, "int8-q"},
                                                         {kLowGradientSums, "dq:low-sums,dk:low-sums,dv:low-sums"}};
  for (const auto& [rounding, name] : kNames) {
    if ((variant.rounding & rounding) != 0) return name;
  }
  return nullptr;
}

// A domain must not give a fault away. The one exception has a single causal flag, as PyTorch's call does.
const char* DomainOf(const Variant& variant) {
  static const std::string kAll = std::string(kEveryCase) + kServingOptions + kEveryEncoding;
  static const std::string kOneAlignment = kAll + " causal=none,top_left";
  return variant.faults[static_cast<size_t>(Fault::kCausalBottomRight)] ? kOneAlignment.c_str() : kAll.c_str();
}

std::vector<attnfuzz_kernel> Kernels() {
  static const std::vector<Variant> kVariants = Variants();
  std::vector<attnfuzz_kernel> kernels;
  for (const Variant& variant : kVariants) {
    kernels.push_back({.size = sizeof(attnfuzz_kernel),
                       .writes_lse = 1,
                       .name = variant.name,
                       .run = Launch,
                       .domain = DomainOf(variant),
                       .allow = AllowanceOf(variant),
                       .user = &variant,
                       .backward = (variant.rounding & kHasBackward) != 0 ? LaunchBackward : nullptr,
                       .writes_dsinks = 1});
  }
  return kernels;
}

}  // namespace
}  // namespace attnfuzz::kernel::zoo

const attnfuzz_plugin* attnfuzz_get_plugin() {
  static const std::vector<attnfuzz_kernel> kKernels = attnfuzz::kernel::zoo::Kernels();
  static const attnfuzz_plugin kPlugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, std::ssize(kKernels),
                                          kKernels.data()};
  return &kPlugin;
}
