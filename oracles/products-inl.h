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
#include <span>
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
constexpr int64_t Pitch(int64_t channels) { return RoundUp(channels, kPadding) + (channels > 32 ? 2 * kPadding : 0); }

HWY_INLINE Vector LoadDoubles(const double* from) { return hn::LoadU(Doubles(), from); }
HWY_INLINE Vector LoadDoubles(const float* from) { return hn::PromoteTo(Doubles(), hn::LoadU(HalfFloats(), from)); }
HWY_INLINE void StoreDoubles(Vector values, double* to) { hn::StoreU(values, Doubles(), to); }
HWY_INLINE void StoreDoubles(Vector values, float* to) {
  hn::StoreU(hn::DemoteTo(HalfFloats(), values), HalfFloats(), to);
}
HWY_INLINE double SumOf(Vector values) { return hn::GetLane(hn::SumOfLanes(Doubles(), values)); }

// Widens as many elements as Floats has lanes, and stores their magnitudes too.
template <typename Element, typename Floats = HalfFloats, typename T>
HWY_INLINE void WidenVector(const std::byte* from, double* values, T* magnitudes) {
  constexpr auto kCount = static_cast<int64_t>(hn::MaxLanes(Floats()));
  const hn::Rebind<Element, Floats> d;
  hn::Vec<decltype(d)> elements = hn::Zero(d);
  std::memcpy(&elements, from, kCount * sizeof(Element));  // `from` may be misaligned even for one element.
  hn::Vec<Floats> floats;
  if constexpr (std::is_same_v<Element, float>) {
    floats = elements;
  } else {
    floats = hn::PromoteTo(Floats(), elements);
  }
  float lanes[kCount];
  hn::StoreU(floats, Floats(), lanes);
#pragma GCC unroll 2
  for (int64_t i = 0; i < kCount; i += kLanes) {
    const Vector doubles = LoadDoubles(lanes + i);
    StoreDoubles(doubles, values + i);
    if constexpr (std::is_same_v<T, double>) StoreDoubles(hn::Abs(doubles), magnitudes + i);
  }
  if constexpr (std::is_same_v<T, float>) hn::StoreU(hn::Abs(floats), Floats(), magnitudes);
}

// The row that lies `offset` bytes from `row`. It need not exist.
HWY_INLINE void PrefetchRow(const void* row, uintptr_t offset, uintptr_t bytes) {
  for (uintptr_t byte = 0; byte < bytes; byte += 64) {
    hwy::Prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(row) + offset + byte));
  }
}

template <typename Element, typename T>
void WidenRows(const std::byte* from, int64_t stride, int64_t keys, int64_t channels, double* HWY_RESTRICT values,
               T* HWY_RESTRICT magnitudes) {
  constexpr auto kSize = static_cast<int64_t>(sizeof(Element));
  const int64_t pitch = Pitch(channels), whole = channels / kPadding * kPadding;
  for (int64_t key = 0; key < keys; ++key, from += stride * kSize, values += pitch, magnitudes += pitch) {
    // The next call's rows arrive while these are multiplied.
    PrefetchRow(from, keys * stride * kSize, channels * kSize);
    if (keys > kPadding) {  // Too many to have stayed in the first-level cache.
      PrefetchRow(values, pitch * sizeof(double), channels * sizeof(double));
      PrefetchRow(magnitudes, pitch * sizeof(T), channels * sizeof(T));
    }
    int64_t done = 0;
    for (; done + kLanesOf<float> <= whole; done += kLanesOf<float>) {
      WidenVector<Element, hn::ScalableTag<float>>(from + done * kSize, values + done, magnitudes + done);
    }
    for (; done < whole; done += kLanes) WidenVector<Element>(from + done * kSize, values + done, magnitudes + done);
    if (whole == channels) continue;
    std::byte tail[kPadding * kSize] = {};
    std::memcpy(tail, from + whole * kSize, (channels - whole) * kSize);
    for (int64_t c = 0; c < kPadding; c += kLanes) {
      WidenVector<Element>(tail + c * kSize, values + whole + c, magnitudes + whole + c);
    }
  }
}

template <typename T>
void WidenCodes(const Tensor& codes, const Scales& scales, int64_t batch, int64_t head, KeyRange keys,
                double* HWY_RESTRICT values, T* HWY_RESTRICT magnitudes) {
  const int64_t channels = codes.shape[3], pitch = Pitch(channels), padded = RoundUp(channels, kPadding);
  for (int64_t key = keys.begin; key < keys.end; ++key, values += pitch, magnitudes += pitch) {
    PrefetchRow(codes.At(batch, head, key), (keys.end - keys.begin) * codes.strides[2], channels);
    Dequantize(codes, scales, batch, head, key, values);
    std::fill(values + channels, values + padded, 0);
    for (int64_t c = 0; c < padded; ++c) magnitudes[c] = static_cast<T>(std::fabs(values[c]));
  }
}

// Some keys of one head of K or V as rows [key][Pitch], whose channels are padded with zeros.
template <typename T>
void Widen(const Tensor& tensor, const Scales& scales, int64_t batch, int64_t head, KeyRange keys, double* values,
           T* magnitudes) {
  const int64_t channels = tensor.shape[3];
  if (channels == 0) return;
  if (scales) return WidenCodes(tensor, scales, batch, head, keys, values, magnitudes);
  const auto widen = tensor.dtype == DType::kF16    ? WidenRows<hwy::float16_t, T>
                     : tensor.dtype == DType::kBF16 ? WidenRows<hwy::bfloat16_t, T>
                                                    : WidenRows<float, T>;
  widen(tensor.At(batch, head, keys.begin), tensor.strides[2], keys.end - keys.begin, channels, values, magnitudes);
}

// A matrix whose element (i, j) lies at data[i * row_step + j * column_step].
template <typename T>
struct Strided {
  Strided From(int64_t row) const { return {data + row * row_step, row_step, column_step}; }

  const T* data;
  int64_t row_step, column_step;
};

// A tile is this many vectors wide, if the block is. The squarer it is, the fewer loads a multiply-add takes.
inline constexpr int kPanelVectors = kLanes == 8 || HWY_ARCH_ARM_A64 ? 4 : 2;

template <typename T>
constexpr int64_t PanelWidth(int64_t width) {
  return std::min(width, kPanelVectors * kLanesOf<T>);
}

// A matrix whose element (i, j) lies at data[i * row_step + j / PanelWidth * panel_step + j % PanelWidth].
template <typename T>
struct Panels {
  const T* data;
  int64_t row_step, panel_step;
};

using Bytes = std::span<const std::byte>;

// Brings memory to the second-level cache a little at a time, while a product keeps the arithmetic units busy.
struct Prefetcher {
  HWY_INLINE void Step() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }

  const std::byte* next;
  size_t step;
};

template <bool kAdd, int kRows, int kVectors, typename T>
HWY_INLINE void MultiplyTile(Strided<T> a, Panels<T> b, int64_t depth, int64_t width, T* HWY_RESTRICT c,
                             Prefetcher& prefetcher) {
  const hn::ScalableTag<T> d;
  hn::Vec<decltype(d)> sums[kRows * kVectors];
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kVectors; ++n) {
    sums[n] = kAdd ? hn::LoadU(d, c + n / kVectors * width + n % kVectors * kLanesOf<T>) : hn::Zero(d);
  }
  for (int64_t j = 0; j < depth; ++j, b.data += b.row_step, a.data += a.column_step) {
    prefetcher.Step();
#pragma GCC unroll 24
    for (int n = 0; n < kRows * kVectors; ++n) {
      const auto factor = hn::Set(d, a.data[n / kVectors * a.row_step]);
      sums[n] = hn::MulAdd(factor, hn::LoadU(d, b.data + n % kVectors * kLanesOf<T>), sums[n]);
    }
  }
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kVectors; ++n) {
    hn::StoreU(sums[n], d, c + n / kVectors * width + n % kVectors * kLanesOf<T>);
  }
}

template <bool kAdd, int kVectors, typename T>
HWY_NOINLINE void MultiplyPanels(const T* data, int64_t pitch, Panels<T> b, int64_t rows, int64_t depth, int64_t width,
                                 T* c, Bytes ahead) {
  // A short tile takes at most half of the registers, and a tall one three quarters.
  constexpr int kShort = std::min(8, 4 * kPanelVectors / kVectors), kTall = kShort * 3 / 2;
  constexpr int64_t kPanel = kVectors * kLanesOf<T>;
  const Strided<T> a{data, kAdd ? 1 : pitch, kAdd ? pitch : 1};
  rows = RoundUp(rows, kShort);
  const int64_t tall_rows = rows / (2 * kTall) * (2 * kTall);
  const int64_t steps = (tall_rows / kTall + (rows - tall_rows) / kShort) * depth * (width / kPanel);
  Prefetcher prefetcher{reinterpret_cast<const std::byte*>(c), 0};
  if (!ahead.empty() && steps > 0) prefetcher = {ahead.data(), std::min<size_t>(ahead.size() / steps, 64)};
  for (int64_t x = 0; x < width; x += kPanel, b.data += b.panel_step) {
    int64_t i = 0;
    for (; i < tall_rows; i += kTall) {
      MultiplyTile<kAdd, kTall, kVectors>(a.From(i), b, depth, width, c + i * width + x, prefetcher);
    }
    for (; i < rows; i += kShort) {
      MultiplyTile<kAdd, kShort, kVectors>(a.From(i), b, depth, width, c + i * width + x, prefetcher);
    }
  }
}

// c[rows][width] = a[rows][depth] x b[depth][width], as for K. With kAdd, c += a[depth][rows] transposed x b, as for V.
// `width` is a power of two and at least a vector. Works on whole tiles, so `a` and `c` must have `rows` padded.
// Prefetches `ahead` meanwhile.
template <bool kAdd, typename T>
void Multiply(const T* a, int64_t pitch, Panels<T> b, int64_t rows, int64_t depth, int64_t width, T* c, Bytes ahead) {
  const auto multiply = width == kLanesOf<T>       ? MultiplyPanels<kAdd, 1, T>
                        : width == 2 * kLanesOf<T> ? MultiplyPanels<kAdd, 2, T>
                                                   : MultiplyPanels<kAdd, kPanelVectors, T>;
  multiply(a, pitch, b, rows, depth, width, c, ahead);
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
