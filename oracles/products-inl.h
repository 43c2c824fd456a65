// The matrix products of the f64 oracle, for one SIMD target.
//
// Scores and weights lie as [key][row], `width` rows to a key. K and V are therefore never transposed or packed: a
// chunk of them is only widened. A block at least a vector wide has its rows in the lanes, and broadcasts the elements
// of K and V. A narrower one, as in decoding, has the channels in the lanes.
#if defined(ATTNFUZZ_ORACLES_PRODUCTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNFUZZ_ORACLES_PRODUCTS_INL_H_
#undef ATTNFUZZ_ORACLES_PRODUCTS_INL_H_
#else
#define ATTNFUZZ_ORACLES_PRODUCTS_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "cases/attention.h"

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Doubles = hn::ScalableTag<double>;
using HalfFloats = hn::Rebind<float, Doubles>;
using Vector = hn::Vec<Doubles>;
template <typename T>
inline constexpr auto kLanesOf = static_cast<int64_t>(hn::MaxLanes(hn::ScalableTag<T>()));
inline constexpr int64_t kLanes = kLanesOf<double>;

// Keys and channels are padded to a multiple of this, which every tile and vector divides.
inline constexpr int64_t kPadding = 8;
static_assert(kPadding % kLanes == 0);

constexpr int64_t RoundUp(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

// The distance between widened rows. The extra keeps a power of two from mapping them all to a few cache sets.
constexpr int64_t Pitch(int64_t channels) { return RoundUp(channels, kPadding) + (channels > 32 ? kPadding : 0); }

HWY_INLINE Vector LoadDoubles(const double* from) { return hn::LoadU(Doubles(), from); }
HWY_INLINE Vector LoadDoubles(const float* from) { return hn::PromoteTo(Doubles(), hn::LoadU(HalfFloats(), from)); }
HWY_INLINE void StoreDoubles(Vector values, double* to) { hn::StoreU(values, Doubles(), to); }
HWY_INLINE void StoreDoubles(Vector values, float* to) {
  hn::StoreU(hn::DemoteTo(HalfFloats(), values), HalfFloats(), to);
}
HWY_INLINE double SumOf(Vector values) { return hn::GetLane(hn::SumOfLanes(Doubles(), values)); }

// Widens kLanes finite elements, and stores their magnitudes too.
template <typename Element, typename T>
HWY_INLINE void WidenVector(const std::byte* from, double* values, T* magnitudes) {
  const hn::Rebind<Element, Doubles> d;
  hn::Vec<decltype(d)> elements = hn::Zero(d);
  std::memcpy(&elements, from, kLanes * sizeof(Element));  // `from` may be misaligned even for one element.
  hn::Vec<HalfFloats> floats;
  if constexpr (std::is_same_v<Element, float>) {
    floats = elements;
  } else {
    floats = hn::PromoteTo(HalfFloats(), elements);
  }
  const Vector doubles = hn::PromoteTo(Doubles(), floats);
  StoreDoubles(doubles, values);
  if constexpr (std::is_same_v<T, float>) {
    hn::StoreU(hn::Abs(floats), HalfFloats(), magnitudes);
  } else {
    StoreDoubles(hn::Abs(doubles), magnitudes);
  }
}

template <typename Element, typename T>
void WidenRows(const std::byte* from, int64_t stride, int64_t keys, int64_t channels, double* HWY_RESTRICT values,
               T* HWY_RESTRICT magnitudes) {
  constexpr auto kSize = static_cast<int64_t>(sizeof(Element));
  const int64_t pitch = Pitch(channels), whole = channels / kPadding * kPadding;
  for (int64_t key = 0; key < keys; ++key, from += stride * kSize, values += pitch, magnitudes += pitch) {
    // The next call's rows arrive while these are multiplied.
    const auto ahead = reinterpret_cast<uintptr_t>(from) + keys * stride * kSize;
    for (int64_t byte = 0; byte < channels * kSize; byte += 64)
      hwy::Prefetch(reinterpret_cast<const char*>(ahead + byte));
    for (int64_t c = 0; c < whole; c += kLanes) WidenVector<Element>(from + c * kSize, values + c, magnitudes + c);
    if (whole == channels) continue;
    std::byte tail[kPadding * kSize] = {};
    std::memcpy(tail, from + whole * kSize, (channels - whole) * kSize);
    for (int64_t c = 0; c < kPadding; c += kLanes) {
      WidenVector<Element>(tail + c * kSize, values + whole + c, magnitudes + whole + c);
    }
  }
}

// Some keys of one head of K or V as rows [key][Pitch], whose channels are padded with zeros.
template <typename T>
void Widen(const Tensor& tensor, int64_t batch, int64_t head, KeyRange keys, double* values, T* magnitudes) {
  const int64_t channels = tensor.shape[3];
  if (channels == 0) return;
  const auto widen = tensor.dtype == DType::kF16    ? WidenRows<hwy::float16_t, T>
                     : tensor.dtype == DType::kBF16 ? WidenRows<hwy::bfloat16_t, T>
                                                    : WidenRows<float, T>;
  widen(tensor.At(batch, head, keys.begin), tensor.strides[2], keys.end - keys.begin, channels, values, magnitudes);
}

// A matrix whose element (i, j) lies at data[i * row_step + j * column_step].
template <typename T>
struct Strided {
  const T* data;
  int64_t row_step, column_step;
};

// With two vectors a row, a tile takes half of the registers.
inline constexpr int kTileRows = kLanes == 8 || HWY_ARCH_ARM_A64 ? 8 : 4;

template <bool kAdd, int kVectors, typename T>
HWY_INLINE void MultiplyTile(Strided<T> a, const T* HWY_RESTRICT b, int64_t depth, int64_t width, T* HWY_RESTRICT c) {
  const hn::ScalableTag<T> d;
  hn::Vec<decltype(d)> sums[kTileRows][kVectors];
#pragma GCC unroll 16
  for (int n = 0; n < kTileRows * kVectors; ++n) {
    const int i = n / kVectors, v = n % kVectors;
    sums[i][v] = kAdd ? hn::LoadU(d, c + i * width + v * kLanesOf<T>) : hn::Zero(d);
  }
  for (int64_t j = 0; j < depth; ++j, b += width, a.data += a.column_step) {
    const auto first = hn::LoadU(d, b), last = hn::LoadU(d, b + (kVectors - 1) * kLanesOf<T>);
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows; ++i) {
      const auto factor = hn::Set(d, a.data[i * a.row_step]);
      sums[i][0] = hn::MulAdd(factor, first, sums[i][0]);
      if constexpr (kVectors == 2) sums[i][1] = hn::MulAdd(factor, last, sums[i][1]);
    }
  }
#pragma GCC unroll 16
  for (int n = 0; n < kTileRows * kVectors; ++n) {
    const int i = n / kVectors, v = n % kVectors;
    hn::StoreU(sums[i][v], d, c + i * width + v * kLanesOf<T>);
  }
}

// c[rows][width] = a[rows][depth] x b[depth][width], or += with kAdd. `width` is a power of two and at least a vector.
// Works on whole tiles, so `a` and `c` must have their rows padded.
template <bool kAdd, typename T>
HWY_NOINLINE void Multiply(Strided<T> a, const T* b, int64_t rows, int64_t depth, int64_t width, T* c) {
  for (int64_t i = 0; i < rows; i += kTileRows, a.data += kTileRows * a.row_step, c += kTileRows * width) {
    if (width == kLanesOf<T>) {
      MultiplyTile<kAdd, 1>(a, b, depth, width, c);
    } else {
      for (int64_t x = 0; x < width; x += 2 * kLanesOf<T>) MultiplyTile<kAdd, 2>(a, b + x, depth, width, c + x);
    }
  }
}

// For a narrow block: dots[key][row] = k[key] . q[row], where both have rows of Pitch(channels).
inline void NarrowDots(const double* k, const double* q, int64_t keys, int64_t channels, int64_t width, double* dots) {
  const int64_t pitch = Pitch(channels);
  for (int64_t key = 0; key < keys; key += 4, k += 4 * pitch) {
    for (int64_t row = 0; row < width; ++row) {
      Vector sums[4] = {hn::Zero(Doubles()), hn::Zero(Doubles()), hn::Zero(Doubles()), hn::Zero(Doubles())};
      for (int64_t c = 0; c < channels; c += kLanes) {
        const Vector query = LoadDoubles(q + row * pitch + c);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) sums[i] = hn::MulAdd(query, LoadDoubles(k + i * pitch + c), sums[i]);
      }
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) dots[(key + i) * width + row] = SumOf(sums[i]);
    }
  }
}

template <int kKeys>
HWY_INLINE void AddWeighted(const double* v, const double* weights, int64_t channels, int64_t width, double* out) {
  const int64_t pitch = Pitch(channels);
  for (int64_t row = 0; row < width; ++row, out += pitch) {
    Vector factors[kKeys];
#pragma GCC unroll 4
    for (int i = 0; i < kKeys; ++i) factors[i] = hn::Set(Doubles(), weights[i * width + row]);
    for (int64_t c = 0; c < channels; c += kLanes) {
      Vector sum = LoadDoubles(out + c);
#pragma GCC unroll 4
      for (int i = 0; i < kKeys; ++i) sum = hn::MulAdd(factors[i], LoadDoubles(v + i * pitch + c), sum);
      StoreDoubles(sum, out + c);
    }
  }
}

// For a narrow block: out[row] += the sum of weights[key][row] x v[key], where both have rows of Pitch(channels).
inline void NarrowSums(const double* v, const double* weights, int64_t keys, int64_t channels, int64_t width,
                       double* out) {
  const int64_t pitch = Pitch(channels);
  int64_t key = 0;
  for (; key + 4 <= keys; key += 4) AddWeighted<4>(v + key * pitch, weights + key * width, channels, width, out);
  for (; key < keys; ++key) AddWeighted<1>(v + key * pitch, weights + key * width, channels, width, out);
}

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
