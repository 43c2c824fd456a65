// Arithmetic on the rows of a block, for one SIMD target.
#if defined(ATTNFUZZ_ORACLES_BLOCK_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNFUZZ_ORACLES_BLOCK_MATH_INL_H_
#undef ATTNFUZZ_ORACLES_BLOCK_MATH_INL_H_
#else
#define ATTNFUZZ_ORACLES_BLOCK_MATH_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <numbers>

#include "oracles/block.h"
#include "oracles/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::HWY_NAMESPACE {

// Exponentials stop falling here. No budget can tell, even grown by e^100 under `low-sums`, and the product of two is
// far from subnormal.
inline constexpr double kLeastExponent = -300;

struct VectorMath {
  using Number = Vector;
  static HWY_INLINE Vector Of(double x) { return hn::Set(Doubles(), x); }
  static HWY_INLINE Vector Abs(Vector x) { return hn::Abs(x); }
  static HWY_INLINE Vector Min(Vector x, Vector y) { return hn::Min(x, y); }
  static HWY_INLINE Vector Max(Vector x, Vector y) { return hn::Max(x, y); }
  // Within 3 ulp up to kLargestExponent. With so narrow a range, it needs half of the instructions of hn::Exp.
  static HWY_INLINE Vector Exp(Vector x) {
    x = hn::Max(x, Of(kLeastExponent));
    // Adding this rounds x / ln 2 to a whole number, and leaves that with the exponent's bias in the low bits.
    const Vector rounder = Of(0x1.8p52 + 1023), rounded = hn::MulAdd(x, Of(std::numbers::log2e), rounder),
                 n = rounded - rounder;
    const Vector r =
        hn::NegMulAdd(n, Of(1.90821492927058770002e-10), hn::NegMulAdd(n, Of(6.93147180369123816490e-01), x));
    // Taylor's series to r^12, in two chains that halve the latency.
    constexpr double kFactorials[] = {1, 1, 2, 6, 24, 120, 720, 5040, 40320, 362880, 3628800, 39916800, 479001600};
    const Vector square = r * r;
    Vector even = Of(1 / kFactorials[12]), odd = Of(1 / kFactorials[11]);
#pragma GCC unroll 5
    for (int k = 10; k >= 2; k -= 2) {
      even = hn::MulAdd(even, square, Of(1 / kFactorials[k]));
      odd = hn::MulAdd(odd, square, Of(1 / kFactorials[k - 1]));
    }
    const Vector series = hn::MulAdd(hn::MulAdd(even, r, odd), r, Of(1));
    return series * hn::BitCast(Doubles(), hn::ShiftLeft<52>(hn::BitCast(hn::RebindToUnsigned<Doubles>(), rounded)));
  }
  static HWY_INLINE Vector IfAbove(Vector x, Vector y, Vector yes, Vector no) { return hn::IfThenElse(x > y, yes, no); }
};

HWY_INLINE Vector Of(double x) { return VectorMath::Of(x); }

// Below kSmallExponent, this cubic is above `factor` times e^x, and its growth is too high by under a millionth.
inline constexpr double kSmallExponent = 0x1p-6;
HWY_INLINE Vector TimesSmallExp(Vector factor, Vector x) {
  return hn::MulAdd(factor * x, hn::MulAdd(hn::MulAdd(x, Of(0.17), Of(0.5)), x, Of(1)), factor);
}

// A number for each row of a block. In a block narrower than a vector, the rows repeat across the lanes.
struct PerRow {
  HWY_INLINE Vector At(int64_t lane) const { return LoadDoubles(values + lane); }
  HWY_INLINE void Set(int64_t lane, Vector vector) { StoreDoubles(vector, values + lane); }
  HWY_INLINE void Add(int64_t lane, Vector vector) { Set(lane, At(lane) + vector); }
  HWY_INLINE void Raise(int64_t lane, Vector vector) { Set(lane, hn::Max(At(lane), vector)); }
  double& operator[](int64_t lane) { return values[lane]; }

  // For a block `width` rows wide. Repeat copies the rows across the lanes, and a fold first gathers each row's lanes.
  void Repeat(int64_t width) {
    for (int64_t lane = width; lane < kLanes; ++lane) values[lane] = values[lane - width];
  }
  void FoldSum(int64_t width) {
    for (int64_t lane = kLanes - 1; lane >= width; --lane) values[lane - width] += values[lane];
    Repeat(width);
  }
  void FoldMax(int64_t width) {
    for (int64_t lane = kLanes - 1; lane >= width; --lane) {
      values[lane - width] = std::max(values[lane - width], values[lane]);
    }
    Repeat(width);
  }

  alignas(64) double values[kBlockRows];
};

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
