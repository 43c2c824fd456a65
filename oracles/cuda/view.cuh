// A call and its current slab, as the kernels see them in device memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "oracles/cuda/device.h"

namespace attnfuzz::device {

inline constexpr int kThreads = 128;

// A number of the answer, and its counterpart in the budget.
struct alignas(16) Pair {
  double value, bound;
};

struct View : Problem {
  const void *q = nullptr, *k = nullptr, *v = nullptr, *mask = nullptr;
  const uint16_t* lists = nullptr;
  double* key_sums = nullptr;       // Of each key's |k|. Under `prescale` only.
  double* value_squares = nullptr;  // The squared length of each key's V.

  const Row* slab_rows = nullptr;
  const Block* blocks = nullptr;
  const Chunk* chunks = nullptr;
  const Stretch* stretches = nullptr;
  Pair* scores = nullptr;    // First q.k and |q|.|k|, then the score and its error, then the weight and its error.
  Pair* partials = nullptr;  // [stretch][kRows][v_dim]: the weights times V, and their errors times |V|.
  RowSums* sums = nullptr;   // Of the slab's rows.

  RowResult* results = nullptr;
  double *out = nullptr, *budget = nullptr;
};

template <DType kType>
__device__ __forceinline__ double Element(const void* tensor, int64_t at) {
  if constexpr (kType == DType::kF16) {
    return __half2float(static_cast<const __half*>(tensor)[at]);
  } else if constexpr (kType == DType::kBF16) {
    return __bfloat162float(static_cast<const __nv_bfloat16*>(tensor)[at]);
  } else {
    return static_cast<const float*>(tensor)[at];
  }
}

// A bool becomes a bias: 0 or -infinity.
__device__ __forceinline__ double Element(DType dtype, const void* tensor, int64_t at) {
  switch (dtype) {
    case DType::kF16: return Element<DType::kF16>(tensor, at);
    case DType::kBF16: return Element<DType::kBF16>(tensor, at);
    case DType::kF32: return Element<DType::kF32>(tensor, at);
    case DType::kF64: return static_cast<const double*>(tensor)[at];
    default: return static_cast<const uint8_t*>(tensor)[at] != 0 ? 0 : -HUGE_VAL;
  }
}

}  // namespace attnfuzz::device
