// The online softmax of one warp's 16 rows, in registers. Lane 4r + c works on rows r and r + 8, called its halves, and
// has columns 2c and 2c + 1 of every 8, both of the scores and of the output.
#pragma once

#include "kernels/cuda/tiles.cuh"

namespace attnfuzz::kernel::gpu {

inline constexpr unsigned kAllLanes = ~0U;
inline constexpr float kHidden = -__builtin_huge_valf();

// exp(score - peak). The difference comes first, and is exactly 0 at the peak however large that is.
__device__ __forceinline__ float Weight(float score, float peak) { return Exp2((score - peak) * 1.44269504F); }

// What to subtract from the scores of a row, which may have seen no key yet.
__device__ __forceinline__ float FinitePeak(float peak) { return peak == kHidden ? 0 : peak; }

__device__ __forceinline__ float Reciprocal(float sum) { return sum == 0 ? 0 : 1 / sum; }

// What a mask adds to a score.
__device__ __forceinline__ float Bias(const View& mask, const char* row, int key) {
  const char* at = row + key * mask.stride.channel * mask.element_bytes;
  if (mask.dtype == ATTNFUZZ_BOOL) return *at != 0 ? 0 : kHidden;
  if (mask.dtype == ATTNFUZZ_F32) return *reinterpret_cast<const float*>(at);
  const uint16_t bits = *reinterpret_cast<const uint16_t*>(at);
  return mask.dtype == ATTNFUZZ_F16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(uint32_t{bits} << 16);
}

// Where kWhole is false, a step skips the keys past `count` and the channels past the tensor's, 16 at a time.
template <bool kBf16, int kDim>
class WarpRows {
 public:
  static constexpr int kKeys = Tiles<kDim>::kKeys;

  __device__ __forceinline__ WarpRows(const LaunchPlan& plan, const Assignment& work) : plan_(plan), work_(work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Min(Row(half), work.rows - 1);
      visible_[half] = work.Visible(row);
      mask_rows_[half] = plan.p.mask ? plan.p.mask.Row(work.b, work.Head(row), work.Query(row)) : nullptr;
    }
  }

  // False for a warp whose rows all lie past the last.
  __device__ bool busy() const { return FirstRow() < work_.rows; }

  template <bool kWhole>
  __device__ __forceinline__ void Score(const Tiles<kDim>& tiles, int count) {
    const int lane = Lane();
    Each(scores_, [](float& score, int) { score = 0; });
#pragma unroll
    for (int c = 0; c < kDim; c += 16) {
      if (!kWhole && c >= plan_.p.head_dim) break;
      uint32_t q[4];
      LoadMatrices(q, &tiles.q.at[FirstRow() + lane % 16][c + lane / 16 * 8]);
#pragma unroll
      for (int j = 0; j < kKeys; j += 16) {
        if (!kWhole && j >= count) break;
        uint32_t k[4];
        LoadMatrices(k, &tiles.k.at[j + lane / 16 * 8 + lane % 8][c + lane / 8 % 2 * 8]);
        MultiplyAdd<kBf16>(scores_[j / 8], q, k[0], k[1]);
        MultiplyAdd<kBf16>(scores_[j / 8 + 1], q, k[2], k[3]);
      }
    }
    // Scaling before the maximum is taken lets the scale be zero or negative.
    Each(scores_, [scale = plan_.p.scale](float& score, int) { score = RoundedProduct(score, scale); });
  }

  // Applies every rule that may hide a key, to the tile that holds these positions.
  __device__ __forceinline__ void Hide(Positions tile) {
#pragma unroll
    for (int n = 0; n < kKeys / 4; ++n) {
      const int position = tile.begin + n / 2 * 8 + Column() + n % 2;
      const int key = plan_.p.mask && position < tile.end ? work_.Key(position) : 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool seen = position >= visible_[half].begin && position < Min(visible_[half].end, tile.end);
        const float bias = !seen ? kHidden : plan_.p.mask ? Bias(plan_.p.mask, mask_rows_[half], key) : 0;
        float& score = scores_[n / 2][2 * half + n % 2];
        score = bias == kHidden ? kHidden : score + bias;
      }
    }
  }

  // Turns the scores into weights, and rescales the sums to the new maximum.
  __device__ __forceinline__ void Exponentiate() {
    float peak[2] = {peak_[0], peak_[1]}, factor[2];
    Each(scores_, [&](float& score, int half) { peak[half] = fmaxf(peak[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peak[half] = fmaxf(peak[half], __shfl_xor_sync(kAllLanes, peak[half], 1));
      peak[half] = fmaxf(peak[half], __shfl_xor_sync(kAllLanes, peak[half], 2));
      factor[half] = Weight(peak_[half], FinitePeak(peak[half]));
      peak_[half] = peak[half];
      sum_[half] *= factor[half];
    }
    Each(out_, [&](float& out, int half) { out *= factor[half]; });
    Each(scores_, [&](float& score, int half) { sum_[half] += score = Weight(score, FinitePeak(peak[half])); });
  }

  // The sums of one product lie in the lanes just as the next needs its left factor.
  template <bool kWhole>
  __device__ __forceinline__ void AddValues(const Tiles<kDim>& tiles, int count) {
    const int lane = Lane();
#pragma unroll
    for (int j = 0; j < kKeys; j += 16) {
      if (!kWhole && j >= count) break;
      const float(&left)[4] = scores_[j / 8], (&right)[4] = scores_[j / 8 + 1];
      const uint32_t weights[4] = {Pack<kBf16>(left[0], left[1]), Pack<kBf16>(left[2], left[3]),
                                   Pack<kBf16>(right[0], right[1]), Pack<kBf16>(right[2], right[3])};
#pragma unroll
      for (int c = 0; c < kDim; c += 16) {
        if (!kWhole && c >= plan_.p.v_dim) break;
        uint32_t v[4];
        LoadMatricesTransposed(v, &tiles.v.at[j + lane % 16][c + lane / 16 * 8]);
        MultiplyAdd<kBf16>(out_[c / 8], weights, v[0], v[1]);
        MultiplyAdd<kBf16>(out_[c / 8 + 1], weights, v[2], v[3]);
      }
    }
  }

  // Writes `width` channels of each row.
  __device__ __forceinline__ void Store(int width) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sum_[half] += __shfl_xor_sync(kAllLanes, sum_[half], 1);
      sum_[half] += __shfl_xor_sync(kAllLanes, sum_[half], 2);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (Row(half) < work_.rows) plan_.splits == 1 ? StoreResult(half, width) : StorePartial(half);
    }
  }

 private:
  static __device__ __forceinline__ int Lane() { return static_cast<int>(threadIdx.x % 32); }
  static __device__ __forceinline__ int FirstRow() { return static_cast<int>(threadIdx.x / 32 * 16); }
  static __device__ __forceinline__ int Row(int half) { return FirstRow() + Lane() / 4 + 8 * half; }
  static __device__ __forceinline__ int Column() { return Lane() % 4 * 2; }

  template <int kCount, typename Visit>
  static __device__ __forceinline__ void Each(float (&fragments)[kCount][4], Visit visit) {
#pragma unroll
    for (int n = 0; n < 4 * kCount; ++n) visit(fragments[n / 4][n % 4], n % 4 / 2);
  }

  __device__ __forceinline__ void StoreResult(int half, int width) const {
    const View& view = plan_.p.out;
    auto* row = reinterpret_cast<uint16_t*>(work_.QueryRow(view, Row(half)));
    const float factor = Reciprocal(sum_[half]);
#pragma unroll
    for (int n = 0; n < kDim / 8; ++n) {
      const int c = 8 * n + Column();
      if (c >= width) break;
      const uint32_t pair = Pack<kBf16>(out_[n][2 * half] * factor, out_[n][2 * half + 1] * factor);
      if (plan_.out_chunked) {
        *reinterpret_cast<uint32_t*>(row + c) = pair;
      } else {
        row[c * view.stride.channel] = static_cast<uint16_t>(pair);
        if (c + 1 < width) row[(c + 1) * view.stride.channel] = static_cast<uint16_t>(pair >> 16);
      }
    }
    if (Column() != 0) return;
    *reinterpret_cast<float*>(work_.QueryRow(plan_.p.lse, Row(half))) = peak_[half] + logf(sum_[half]);
  }

  __device__ __forceinline__ void StorePartial(int half) const {
    float* partial = plan_.Partial(work_.b, work_.Head(Row(half)), work_.Query(Row(half)));
    partial += work_.split * plan_.PartialFloats();
    if (Column() == 0) {
      partial[0] = peak_[half];
      partial[1] = sum_[half];
    }
#pragma unroll
    for (int n = 0; n < kDim / 4; ++n) {
      const int c = n / 2 * 8 + Column() + n % 2;
      if (c < plan_.p.v_dim) partial[2 + c] = out_[n / 2][2 * half + n % 2];
    }
  }

  const LaunchPlan& plan_;
  const Assignment& work_;
  Positions visible_[2];
  const char* mask_rows_[2];
  float peak_[2] = {kHidden, kHidden};
  float sum_[2] = {};  // Over this lane's columns, until Store.
  float scores_[kKeys / 8][4];
  float out_[kDim / 8][4] = {};
};

}  // namespace attnfuzz::kernel::gpu
