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
      {"zero_scale_is_default", {kZeroScaleIsDefault}},
      {"scale_from_v_dim", {kScaleFromVDim}},
      {"scale_from_padded_dim", {kScaleFromPaddedDim}},
      {"decode_drops_window", {kDecodeDropsWindow}},
      {"mask_drops_causal", {kMaskDropsCausal}},
      {"peak_before_scale", {kPeakBeforeScale}},
      {"group_by_shift", {kGroupByShift}},
      {"offset_from_longest", {kOffsetFromLongest}},
      {"lse_of_first_split", {kLseOfFirstSplit}, 0, 2},
      {"v_takes_k_stride", {kVTakesKStride}},
      {"q_inner_stride", {kQInnerStride}},
      {"zero_stride_is_unset", {kZeroStrideIsUnset}},
      {"out_assumed_dense", {kOutAssumedDense}},
      {"packed_lse_transposed", {kPackedLseTransposed}},
      {"self_attention_starts", {kSelfAttentionStarts}},
      {"aligned_key_loads", {kAlignedKeyLoads}},
      {"pages_assumed_consecutive", {kPagesAssumedConsecutive}},
      {"mask_flat_index", {kMaskFlatIndex}},
      {"blocks_of_head_zero", {kBlocksOfHeadZero}},
      {"scales_q_in_place", {kScalesQInPlace}},
      {"append_at_first_start", {kAppendAtFirstStart}},
      {"hidden_first_tile", {kHiddenFirstTile}},
      {"empty_row_divides", {kEmptyRowDivides}},
      {"empty_split_divides", {kEmptySplitDivides}, 0, 2},
      {"mask_tile_by_ends", {kMaskTileByEnds}},
      {"window_from_last_row", {kWindowFromLastRow}},
      {"empty_list_keeps_first", {kEmptyListKeepsFirst}},
      {"key_offset_int32", {kKeyOffsetInt32}},
      {"value_offset_uint32", {kValueOffsetUint32}},
      {"page_offset_int32", {kPageOffsetInt32}},
      {"key_index_int16", {kKeyIndexInt16}},
      {"grid16_bits", {kGrid16Bits}},
      {"shared_memory_limit", {kSharedMemoryLimit}},
      {"split_count_divides_by_zero", {kSplitCountDividesByZero}},
      {"no_keys_early_return", {kNoKeysEarlyReturn}},
      {"empty_sequence_ends_batch", {kEmptySequenceEndsBatch}},
      {"value_tail_loaded", {kValueTailLoaded}},
      {"nan_sum_is_empty", {kNanSumIsEmpty}},
      {"peak_starts_finite", {kPeakStartsFinite}},
      {"causal_finite", {kCausalFinite}},
      {"bool_mask_finite", {kBoolMaskFinite}},
      {"lone_key_dropped", {kLoneKeyDropped}},
      {"lone_query_dropped", {kLoneQueryDropped}},
      {"head_dim_tail_dropped", {kHeadDimTailDropped}},
      {"diagonal_tile_unmasked", {kDiagonalTileUnmasked}},
      {"store_tail_overruns", {kStoreTailOverruns}},
      {"append_wraps_in_block", {kAppendWrapsInBlock}},
      {"partial_block_dropped", {kPartialBlockDropped}},
      {"large_page_stalls", {kLargePageStalls}},
      {"dot_overflows_f16", {kDotOverflowsF16}},
      {"sum_overflows_f16", {kSumOverflowsF16}},
      {"short_row_skips_peak", {kShortRowSkipsPeak}},
      {"flushes_subnormals", {kFlushesSubnormals}},
      {"lazy_rescale", {kLazyRescale}},
      {"unchecked_v_length", {kUncheckedVLength}},
      {"unchecked_heads", {kUncheckedHeads}},
      {"capacity_off_by_one", {kCapacityOffByOne}},
      {"plan_keeps_scale", {kPlanKeepsScale}},
      {"plan_keeps_strides", {kPlanKeepsStrides}},
      {"stale_accumulator", {kStaleAccumulator}},
      {"merge_race", {kMergeRace}, 0, 2},
      {"mask_as_q_type", {kMaskAsQType}},
      {"mask_rounded_to_t", {kMaskRoundedToT}},
      {"bias_as_bool", {kBiasAsBool}},
      {"long_prescale", {kLongRowSkipsRescale}, kPrescale},
      {"long_low_scores", {kChunkSkipsFirstKey}, kLowScores},
      {"long_tf32", {kValueRingWraps}, kTf32},
      {"long_split", {kLongSplitsAveraged}, kRoundedSplits, 4},
      {"long_rounded_sum", {kLongSumSkipsRescale}, kRoundedWeights | kRoundedSum},
      {"long_low_lse", {kLongLseStalePeak}, kLowLse},
      {"long_low_sums", {kLongTailDropped}, kLowSums},
      {"causal_bottom_right", {kCausalBottomRight}},
      {"window_one_wider", {kWindowOneWider}},
      {"mask_inverted", {kMaskInverted}},
      {"heads_interleaved", {kHeadsInterleaved}},
      {"lse_base2", {kLseBase2}},
      {"default_scale_one", {kDefaultScaleOne}},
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
  };
}

// No variant uses more than one.
const char* AllowanceOf(const Variant& variant) {
  constexpr std::pair<Rounding, const char*> kNames[] = {
      {kPrescale, "prescale"},      {kLowScores, "low-scores"}, {kTf32, "tf32"},       {kRoundedSplits, "split"},
      {kRoundedSum, "rounded-sum"}, {kLowLse, "low-lse"},       {kLowSums, "low-sums"}};
  for (const auto& [rounding, name] : kNames) {
    if ((variant.rounding & rounding) != 0) return name;
  }
  return nullptr;
}

// A domain must not give a fault away. The one exception has a single causal flag, as PyTorch's call does.
const char* DomainOf(const Variant& variant) {
  static const std::string kOneAlignment = std::string(kEveryCase) + " causal=none,top_left";
  return variant.faults[static_cast<size_t>(Fault::kCausalBottomRight)] ? kOneAlignment.c_str() : kEveryCase;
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
                       .user = &variant});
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
