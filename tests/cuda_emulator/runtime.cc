// The host's side of the emulator: memory, errors, limits and launches.
#include <cuda_runtime.h>

#include <cstdlib>
#include <map>
#include <mutex>

#include "tests/cuda_emulator/block.h"

namespace {

using attnfuzz::emulator::kMostSharedBytes;

constexpr size_t kSharedBytesUnasked = 48 << 10;

thread_local cudaError_t last_error = cudaSuccess;
std::mutex device_mutex;
std::map<const void*, size_t> shared_bytes_allowed;

cudaError_t Note(cudaError_t error) {
  if (error != cudaSuccess) last_error = error;
  return error;
}

bool Within(dim3 size, dim3 limit) {
  return size.x - 1 < limit.x && size.y - 1 < limit.y && size.z - 1 < limit.z;  // A size of 0 wraps round.
}

}  // namespace

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorMisalignedAddress: return "misaligned address";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    default: return "unrecognized error code";
  }
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) { return Note(device == 0 ? cudaSuccess : cudaErrorInvalidDevice); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = 108; break;
    case cudaDevAttrComputeCapabilityMajor: *value = 8; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = kMostSharedBytes; break;
  }
  return cudaSetDevice(device);
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (posix_memalign(memory, 256, bytes) != 0) return Note(cudaErrorMemoryAllocation);
  return cudaMemset(*memory, 0xFF, bytes);
}

cudaError_t cudaFree(void* memory) {
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  if (bytes != 0) std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int byte, size_t bytes) {
  if (bytes != 0) std::memset(to, byte, bytes);
  return cudaSuccess;
}

namespace attnfuzz::emulator {

cudaError_t AllowSharedMemory(const void* kernel, int bytes) {
  if (bytes < 0 || static_cast<size_t>(bytes) > kMostSharedBytes) return Note(cudaErrorInvalidValue);
  const std::lock_guard lock(device_mutex);
  shared_bytes_allowed[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t Launch(const cudaLaunchConfig_t& config, const void* kernel, const std::function<void()>& thread) {
  const std::lock_guard lock(device_mutex);
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (!Within(gridDim, {0x7FFFFFFF, 65535, 65535}) || !Within(blockDim, {1024, 1024, 64}) ||
      blockDim.x * blockDim.y * blockDim.z > 1024) {
    return Note(cudaErrorInvalidConfiguration);
  }
  const size_t allowed = shared_bytes_allowed.try_emplace(kernel, kSharedBytesUnasked).first->second;
  if (config.dynamicSmemBytes > allowed) return Note(cudaErrorInvalidValue);

  const char* given = std::getenv("CUDA_EMULATOR_SEED");
  uint64_t seed = given != nullptr ? std::strtoull(given, nullptr, 10) << 32 : 0;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        if (const cudaError_t error = RunBlock(thread, config.dynamicSmemBytes, ++seed)) return Note(error);
      }
    }
  }
  return cudaSuccess;
}

}  // namespace attnfuzz::emulator
