// The matrix product of the f64 oracle's backward pass, for one SIMD target. It takes any number of rows, and rounds a
// long sum less often than the forward pass's does: each call sums from zero, and adds to the result once.
#if defined(ATTNFUZZ_ORACLES_GRADIENTS_PRODUCTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNFUZZ_ORACLES_GRADIENTS_PRODUCTS_INL_H_
#undef ATTNFUZZ_ORACLES_GRADIENTS_PRODUCTS_INL_H_
#else
#define ATTNFUZZ_ORACLES_GRADIENTS_PRODUCTS_INL_H_
#endif

#include <hwy/highway.h>

#include "oracles/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::HWY_NAMESPACE {

// c[rows][width] = a[rows][depth] x b[depth][width], or that added to c. `width` is a whole number of vectors.
template <typename T>
struct Product {
  Strided<T> a;
  const T* b;
  T* c;
  int64_t rows, depth, width;
  bool adds;
};

template <int kRows, int kVectors, typename T>
HWY_INLINE void MultiplyBlock(const Product<T>& x, int64_t row, int64_t column) {
  const hn::ScalableTag<T> d;
  hn::Vec<decltype(d)> sums[kRows * kVectors];
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kVectors; ++n) sums[n] = hn::Zero(d);
  const T *a = x.a.From(row).data, *b = x.b + column;
  for (int64_t step = 0; step < x.depth; ++step, a += x.a.column_step, b += x.width) {
#pragma GCC unroll 24
    for (int n = 0; n < kRows * kVectors; ++n) {
      sums[n] =
          hn::MulAdd(hn::Set(d, a[n / kVectors * x.a.row_step]), hn::LoadU(d, b + n % kVectors * kLanesOf<T>), sums[n]);
    }
  }
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kVectors; ++n) {
    T* c = x.c + (row + n / kVectors) * x.width + column + n % kVectors * kLanesOf<T>;
    hn::StoreU(x.adds ? sums[n] + hn::LoadU(d, c) : sums[n], d, c);
  }
}

// As many vectors at once as the registers hold, then fewer for the columns that remain.
template <typename T, int kVectors = kPanelVectors>
HWY_NOINLINE void MultiplyInto(const Product<T> x, int64_t column = 0) {
  constexpr int kRows = kVectors == kPanelVectors ? 6 : 8;
  for (; column + kVectors * kLanesOf<T> <= x.width; column += kVectors * kLanesOf<T>) {
    int64_t row = 0;
    for (; row + kRows <= x.rows; row += kRows) MultiplyBlock<kRows, kVectors>(x, row, column);
    for (; row + 2 <= x.rows; row += 2) MultiplyBlock<2, kVectors>(x, row, column);
    if (row < x.rows) MultiplyBlock<1, kVectors>(x, row, column);
  }
  if constexpr (kVectors > 1) {
    if (column < x.width) MultiplyInto<T, kVectors / 2>(x, column);
  }
}

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
