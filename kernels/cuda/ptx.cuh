// The instructions that CUDA C++ has no word for. Each has its PTX for nvcc, and a second body for the emulator.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

extern __shared__ __align__(16) unsigned char dynamic_shared_memory[];

namespace attnfuzz::kernel::gpu {

#ifdef __CUDACC__

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy `bytes`, and zeros up to 16. Both addresses must be multiples of 16.
__device__ __forceinline__ void CopyAsync(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(bytes)
               : "memory");
}

// Waits for this thread's copies. Those of the others need a barrier as well.
__device__ __forceinline__ void WaitForCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Four matrices of 8 x 8. Lane 8m + r gives row r of matrix m, and lane 4r + c gets its elements 2c and 2c + 1.
__device__ __forceinline__ void LoadMatrices(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(SharedAddress(row))
               : "memory");
}

__device__ __forceinline__ void LoadMatricesTransposed(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(SharedAddress(row))
               : "memory");
}

// sums (16 x 8) += a (16 x 16) times b (16 x 8). `a` is four matrices: top left, bottom left, top right, bottom right.
// `b0` and `b1` are its upper and lower half, transposed. Lane 4r + c has columns 2c and 2c + 1 of the sums' row r,
// then those of row r + 8.
template <bool kBf16>
__device__ __forceinline__ void MultiplyAdd(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kBf16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// Good to 2 ulp, exact at 0, and 0 where the result would be subnormal.
__device__ __forceinline__ float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// A product that is never fused with a later addition.
__device__ __forceinline__ float RoundedProduct(float x, float y) { return __fmul_rn(x, y); }

#else

using emulator::CopyAsync;

inline void WaitForCopies() {
  emulator::CommitCopies();
  emulator::WaitForCopies(0);
}
inline void LoadMatrices(uint32_t (&to)[4], const void* row) { emulator::LoadMatrices(to, row, false); }
inline void LoadMatricesTransposed(uint32_t (&to)[4], const void* row) { emulator::LoadMatrices(to, row, true); }

template <bool kBf16>
void MultiplyAdd(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::MultiplyAdd(sums, a, b0, b1, kBf16);
}

inline float Exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline float RoundedProduct(float x, float y) {
  const volatile float product = x * y;
  return product;
}

#endif

// Rounds two floats to the 16-bit type. `low` comes first in memory.
template <bool kBf16>
__device__ __forceinline__ uint32_t Pack(float low, float high) {
  uint32_t bits;
  if constexpr (kBf16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&bits, &pair, sizeof(bits));
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&bits, &pair, sizeof(bits));
  }
  return bits;
}

}  // namespace attnfuzz::kernel::gpu
