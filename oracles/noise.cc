#include "oracles/noise.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "oracles/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "oracles/noise.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr double kLeastNonzero = 0.9, kMostImbalance = 4 /* About 1 for coins. */, kMostChannelSize = 3;
constexpr int64_t kTileKeys = 16;

// What is summed over the keys, for each channel.
enum Sum { kSigns, kWithLastKey, kWithNextChannel, kNonzero, kSquares, kSumCount };

// `tile` is [key][channel], with one more element after it. `last_signs` carries each channel's sign on.
template <typename D>
HWY_INLINE void AddChannels(D d, const double* tile, int64_t keys, int64_t channels, double* sums, double* last_signs) {
  const auto zero = hn::Zero(d), one = hn::Set(d, 1);
  const auto sign_of = [&](auto x) HWY_ATTR { return hn::IfThenZeroElse(x == zero, hn::CopySignToAbs(one, x)); };
  auto signs = zero, with_last = zero, with_next = zero, nonzero = zero, squares = zero;
  auto last = hn::LoadU(d, last_signs);
  for (int64_t key = 0; key < keys; ++key, tile += channels) {
    const auto value = hn::LoadU(d, tile), sign = sign_of(value);
    signs = signs + sign;
    with_last = hn::MulAdd(sign, last, with_last);
    with_next = hn::MulAdd(sign, sign_of(hn::LoadU(d, tile + 1)), with_next);
    nonzero = hn::MulAdd(sign, sign, nonzero);
    squares = hn::MulAdd(value, value, squares);
    last = sign;
  }
  hn::StoreU(last, d, last_signs);
  for (const auto& part : {signs, with_last, with_next, nonzero, squares}) {
    hn::StoreU(hn::LoadU(d, sums) + part, d, sums);
    sums += channels;
  }
}

bool IsNoise(const Tensor& v, const Scales& scales, int64_t batch, int64_t head, KeyRange range) {
  const int64_t keys = range.end - range.begin;
  const hn::ScalableTag<double> d;
  const int64_t channels = v.shape[3], lanes = static_cast<int64_t>(hn::Lanes(d));
  std::vector<double> tile(kTileKeys * channels + 1), sums(kSumCount * channels), last_signs(channels);
  for (int64_t first = 0; first < keys; first += kTileKeys) {
    const int64_t count = std::min(kTileKeys, keys - first), run = v.strides[2] == channels ? count : 1;
    for (int64_t key = 0; scales && key < count; ++key)
      Dequantize(v, scales, batch, head, range.begin + first + key, &tile[key * channels]);
    for (int64_t key = 0; !scales && key < count; key += run)
      ReadElements(v.dtype, v.At(batch, head, range.begin + first + key), 1, run * channels, &tile[key * channels]);
    int64_t c = 0;
    for (; c + lanes <= channels; c += lanes) AddChannels(d, &tile[c], count, channels, &sums[c], &last_signs[c]);
    for (; c < channels; ++c)
      AddChannels(hn::CappedTag<double, 1>(), &tile[c], count, channels, &sums[c], &last_signs[c]);
  }

  const auto of = [&](Sum sum) { return sums.data() + sum * channels; };
  const auto mean = [&](Sum sum) {
    return std::accumulate(of(sum), of(sum) + channels, 0.0) / static_cast<double>(channels);
  };
  const auto is_balanced = [&](Sum sum, int64_t terms, int64_t count) {
    return std::inner_product(of(sum), of(sum) + count, of(sum), 0.0) <
           kMostImbalance * static_cast<double>(terms * count);
  };
  return mean(kNonzero) / static_cast<double>(keys) > kLeastNonzero && is_balanced(kSigns, keys, channels) &&
         is_balanced(kWithLastKey, keys - 1, channels) && is_balanced(kWithNextChannel, keys, channels - 1) &&
         *std::max_element(of(kSquares), of(kSquares) + channels) <= kMostChannelSize * mean(kSquares);
}

}  // namespace
}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnfuzz {

HWY_EXPORT(IsNoise);

bool MayHaveRowBudgets(const Attention& attention, int64_t batch, Allowances allow) {
  constexpr int64_t kLeastKeys = 64, kLeastChannels = 8;
  const KeyRange keys = attention.Reach(batch);
  return keys.end - keys.begin >= kLeastKeys && attention.v_dim() >= kLeastChannels && (allow & kLowSums) == 0;
}

bool HasRowBudgets(const Attention& attention, int64_t batch, int64_t kv_head, Allowances allow) {
  return MayHaveRowBudgets(attention, batch, allow) &&
         HWY_DYNAMIC_DISPATCH(IsNoise)(attention.v, attention.v_scales, batch, kv_head, attention.Reach(batch));
}

}  // namespace attnfuzz
#endif
