// The number types that kernels round to, and those that the oracles compute in.
#pragma once

#include <cmath>

#include "cases/dtype.h"

#ifdef __CUDACC__
#define ATTNFUZZ_ANYWHERE __host__ __device__ __forceinline__
#else
#define ATTNFUZZ_ANYWHERE inline __attribute__((always_inline))
#endif

namespace attnfuzz {

inline constexpr double kUlp32 = 0x1p-23;  // A whole ulp, because tensor cores truncate.

struct Precision {
  double unit;   // The relative error of one rounding.
  double tiny;   // The absolute error at underflow. f16 has subnormals, and the wider types may flush them.
  double limit;  // Inputs beyond this may overflow a correct kernel.
};

constexpr Precision PrecisionOf(DType dtype) {
  if (dtype == DType::kF16) return {0x1p-11, 0x1p-25, 6e4};
  return {dtype == DType::kBF16 ? 0x1p-8 : 0x1p-24, 0x1p-120, 0x1p32};
}

// What the formulas need of a number type besides +, -, * and /.
struct ScalarMath {
  using Number = double;
  static ATTNFUZZ_ANYWHERE double Of(double x) { return x; }
  static ATTNFUZZ_ANYWHERE double Abs(double x) { return fabs(x); }
  static ATTNFUZZ_ANYWHERE double Min(double x, double y) { return fmin(x, y); }
  static ATTNFUZZ_ANYWHERE double Max(double x, double y) { return fmax(x, y); }
  static ATTNFUZZ_ANYWHERE double Exp(double x) { return exp(x); }
  static ATTNFUZZ_ANYWHERE double IfAbove(double x, double y, double yes, double no) { return x > y ? yes : no; }
};

}  // namespace attnfuzz
