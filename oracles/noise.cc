#include "oracles/noise.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <vector>

#include "base/random.h"
#include "oracles/rows.h"
#include "oracles/score.h"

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

// Tells whether a channel holds each value about as often as its negative. A rounding's relative error depends on the
// mantissa alone, so it sums the values that share a channel and a mantissa. Sums that a hash puts in one bin still
// have the size of a random walk if each of them has.
class Symmetry {
 public:
  explicit Symmetry(int64_t channels) : multipliers_(channels) {
    for (int64_t c = 0; c < channels; ++c) multipliers_[c] = SubKey(0, c) | 1;
  }

  // `tile` is [key][channel].
  void Add(const double* tile, int64_t keys) {
    constexpr uint64_t kSignAndExponent = ~uint64_t{0} << 52;
    for (int64_t key = 0; key < keys; ++key) {
      for (const uint64_t multiplier : multipliers_) {
        const double value = *tile++;
        bins_[(std::bit_cast<uint64_t>(value) | kSignAndExponent) * multiplier >> (64 - kBinBits)] += value;
      }
    }
  }

  // `squares` is the sum of the squares of all values.
  bool Holds(double squares) const {
    return std::inner_product(bins_.begin(), bins_.end(), bins_.begin(), 0.0) < kMostImbalance * squares;
  }

 private:
  static constexpr int kBinBits = 10;

  std::vector<uint64_t> multipliers_;
  std::vector<double> bins_ = std::vector<double>(1 << kBinBits);
};

bool IsNoise(const Tensor& v, const Scales& scales, int64_t batch, int64_t head, KeyRange range, bool rounded) {
  const int64_t keys = range.end - range.begin;
  const hn::ScalableTag<double> d;
  const int64_t channels = v.shape[3], lanes = static_cast<int64_t>(hn::Lanes(d));
  std::vector<double> tile(kTileKeys * channels + 1), sums(kSumCount * channels), last_signs(channels);
  auto symmetry = rounded ? std::make_optional<Symmetry>(channels) : std::nullopt;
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
    if (symmetry) symmetry->Add(tile.data(), count);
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
         *std::max_element(of(kSquares), of(kSquares) + channels) <= kMostChannelSize * mean(kSquares) &&
         (!symmetry || symmetry->Holds(mean(kSquares) * static_cast<double>(channels)));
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
  // A part of `split` with one heavy key is that key's V.
  const Allowances round_v = kDequant | kSplit | (attention.dtype() == DType::kF32 ? kTf32 : 0);
  return MayHaveRowBudgets(attention, batch, allow) &&
         HWY_DYNAMIC_DISPATCH(IsNoise)(attention.v, attention.v_scales, batch, kv_head, attention.Reach(batch),
                                       (InEffect(attention, allow) & round_v) != 0);
}

}  // namespace attnfuzz
#endif
