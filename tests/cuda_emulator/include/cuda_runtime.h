// The part of CUDA that attnfuzz uses, for the CPU. A .cu file compiled as C++ finds this header in place of NVIDIA's.
//
// Device memory is host memory, and every call has finished when it returns. The device has the limits of an A100.
// Blocks run one at a time, and a warp runs as far ahead of the others as the barriers let it, in an order drawn from
// CUDA_EMULATOR_SEED. Shared memory keeps what the last block left. A kernel that breaks a rule is stopped: the cause
// goes to stderr, and the launch returns an error.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>
#include <utility>

#include "tests/cuda_emulator/device.h"

#define __host__
#define __device__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// Dynamic shared memory must be declared outside any namespace, in these words, which nvcc takes too:
//   extern __shared__ __align__(16) unsigned char dynamic_shared_memory[];
#define __shared__ thread_local

struct CUstream_st;
using cudaStream_t = CUstream_st*;
inline constexpr cudaStream_t cudaStreamPerThread = nullptr;
inline constexpr unsigned cudaStreamNonBlocking = 1;

enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount = 16,
  cudaDevAttrComputeCapabilityMajor = 75,
  cudaDevAttrComputeCapabilityMinor = 76,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 97
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  void* attrs;
  unsigned numAttrs;
};

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMalloc(void** memory, size_t bytes);  // Fills it with NaN.
cudaError_t cudaFree(void* memory);
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind);
cudaError_t cudaMemset(void* to, int byte, size_t bytes);

inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = nullptr;
  return cudaSuccess;
}
inline cudaError_t cudaFreeAsync(void* memory, cudaStream_t) { return cudaFree(memory); }
inline cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

template <typename T>
cudaError_t cudaMalloc(T** memory, size_t bytes) {
  return cudaMalloc(reinterpret_cast<void**>(memory), bytes);
}
template <typename T>
cudaError_t cudaMallocAsync(T** memory, size_t bytes, cudaStream_t) {
  return cudaMalloc(memory, bytes);
}
template <typename T>
cudaError_t cudaMallocHost(T** memory, size_t bytes) {
  return cudaMalloc(memory, bytes);
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t = {}) {
  return cudaMemcpy(to, from, bytes, kind);
}
inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t = {}) {
  return cudaMemset(to, byte, bytes);
}

namespace attnfuzz::emulator {
cudaError_t AllowSharedMemory(const void* kernel, int bytes);
cudaError_t Launch(const cudaLaunchConfig_t& config, const void* kernel, const std::function<void()>& thread);
}  // namespace attnfuzz::emulator

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return attnfuzz::emulator::AllowSharedMemory(reinterpret_cast<const void*>(kernel), bytes);
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... given) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a parameter may be a pointer.
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters must fit in 4 KiB");
  const std::tuple<Parameters...> arguments(std::forward<Arguments>(given)...);
  return attnfuzz::emulator::Launch(*config, reinterpret_cast<const void*>(kernel),
                                    [&] { std::apply(kernel, arguments); });
}

// Device functions.

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) double2 {
  double x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline constexpr int warpSize = 32;

inline void __syncthreads() { attnfuzz::emulator::SyncBlock(false); }
inline int __syncthreads_or(int vote) { return attnfuzz::emulator::SyncBlock(vote != 0) != 0 ? 1 : 0; }
inline int __syncthreads_and(int vote) { return attnfuzz::emulator::SyncBlock(vote == 0) == 0 ? 1 : 0; }
inline int __syncthreads_count(int vote) { return attnfuzz::emulator::SyncBlock(vote != 0); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return attnfuzz::emulator::Ballot(mask, vote != 0); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0 ? 1 : 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote == 0 ? 1 : 0) == 0 ? 1 : 0; }
inline void __syncwarp(unsigned mask = ~0U) { __ballot_sync(mask, 0); }
inline void __threadfence() {}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = attnfuzz::emulator::Shuffle(mask, bits, (attnfuzz::emulator::Lane() & -width) | (source & (width - 1)));
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, attnfuzz::emulator::Lane() ^ flip);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta) {
  const int lane = attnfuzz::emulator::Lane(), source = lane + static_cast<int>(delta);
  return __shfl_sync(mask, value, source < warpSize ? source : lane);
}

// Threads switch only at barriers, so each of these is atomic as it stands.
template <typename T>
T atomicExch(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, value);
}
template <typename T>
T atomicAdd(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, *at + value);
}
template <typename T>
T atomicOr(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, *at | value);
}
template <typename T>
T atomicMax(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, *at < value ? value : *at);
}
template <typename T>
T atomicMin(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, value < *at ? value : *at);
}
template <typename T>
T atomicCAS(T* at, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return std::exchange(*at, *at == expected ? value : *at);
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
