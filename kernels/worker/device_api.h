// The part of CUDA's driver API that the worker calls, declared here so that building it needs no toolkit.
// tests/cuda_driver/check_api.cc holds these declarations against cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

// Each function: its name in cuda.h, the symbol that the driver exports for it, and its parameters.
// cuEventElapsedTime has a later symbol too, which drivers before 12.8 lack.
// clang-format off
#define ATTNFUZZ_DRIVER_FUNCTIONS(X)                                                                                 \
  X(cuInit, cuInit, (unsigned))                                                                                      \
  X(cuDriverGetVersion, cuDriverGetVersion, (int*))                                                                  \
  X(cuGetErrorName, cuGetErrorName, (CUresult, const char**))                                                        \
  X(cuGetErrorString, cuGetErrorString, (CUresult, const char**))                                                    \
  X(cuDeviceGetCount, cuDeviceGetCount, (int*))                                                                      \
  X(cuDeviceGet, cuDeviceGet, (CUdevice*, int))                                                                      \
  X(cuDeviceGetName, cuDeviceGetName, (char*, int, CUdevice))                                                        \
  X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, (CUcontext*, CUdevice))                                      \
  X(cuCtxSetCurrent, cuCtxSetCurrent, (CUcontext))                                                                   \
  X(cuCtxSynchronize, cuCtxSynchronize, ())                                                                          \
  X(cuStreamCreate, cuStreamCreate, (CUstream*, unsigned))                                                           \
  X(cuEventCreate, cuEventCreate, (CUevent*, unsigned))                                                              \
  X(cuEventRecord, cuEventRecord, (CUevent, CUstream))                                                               \
  X(cuEventElapsedTime, cuEventElapsedTime, (float*, CUevent, CUevent))                                              \
  X(cuMemGetInfo, cuMemGetInfo_v2, (size_t*, size_t*))                                                               \
  X(cuMemAlloc, cuMemAlloc_v2, (CUdeviceptr*, size_t))                                                               \
  X(cuMemFree, cuMemFree_v2, (CUdeviceptr))                                                                          \
  X(cuMemcpyHtoD, cuMemcpyHtoD_v2, (CUdeviceptr, const void*, size_t))                                               \
  X(cuMemcpyDtoH, cuMemcpyDtoH_v2, (void*, CUdeviceptr, size_t))                                                     \
  X(cuMemGetAllocationGranularity, cuMemGetAllocationGranularity,                                                    \
    (size_t*, const CUmemAllocationProp*, CUmemAllocationGranularity_flags))                                         \
  X(cuMemAddressReserve, cuMemAddressReserve, (CUdeviceptr*, size_t, size_t, CUdeviceptr, unsigned long long))       \
  X(cuMemAddressFree, cuMemAddressFree, (CUdeviceptr, size_t))                                                       \
  X(cuMemCreate, cuMemCreate,                                                                                        \
    (CUmemGenericAllocationHandle*, size_t, const CUmemAllocationProp*, unsigned long long))                         \
  X(cuMemRelease, cuMemRelease, (CUmemGenericAllocationHandle))                                                      \
  X(cuMemMap, cuMemMap, (CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long))             \
  X(cuMemUnmap, cuMemUnmap, (CUdeviceptr, size_t))                                                                   \
  X(cuMemSetAccess, cuMemSetAccess, (CUdeviceptr, size_t, const CUmemAccessDesc*, size_t))
// clang-format on

namespace attnfuzz::cuda {

using CUresult = int;
using CUdevice = int;
using CUdeviceptr = unsigned long long;
using CUmemGenericAllocationHandle = unsigned long long;
using CUmemAllocationGranularity_flags = int;
using CUcontext = struct Context*;
using CUstream = struct Stream*;
using CUevent = struct Event*;

inline constexpr CUresult kSuccess = 0, kOutOfMemory = 2, kStubLibrary = 34, kNoDevice = 100;
inline constexpr int kOnDevice = 1, kPinned = 1, kReadWrite = 3, kLeastGranularity = 0;

struct CUmemLocation {
  int type = kOnDevice;
  int id = 0;
};

struct CUmemAllocationProp {
  int type = kPinned;
  int handle_types = 0;
  CUmemLocation location;
  void* windows_only = nullptr;
  uint64_t flags = 0;
};

struct CUmemAccessDesc {
  CUmemLocation location;
  int flags = kReadWrite;
};

struct Driver {
#define ATTNFUZZ_MEMBER(name, symbol, parameters) CUresult(*name) parameters;  // NOLINT(bugprone-macro-parentheses)
  ATTNFUZZ_DRIVER_FUNCTIONS(ATTNFUZZ_MEMBER)
#undef ATTNFUZZ_MEMBER
};

// Loads libcuda.so.1 on the first call. Throws InputError if it is missing or too old.
const Driver& Api();

// The release, such as "580.65.06", from the name of the library's file. Empty if that does not give it.
std::string DriverRelease();

// Its text is like "CUDA_ERROR_ILLEGAL_ADDRESS (an illegal memory access was encountered)".
class Error : public std::runtime_error {
 public:
  explicit Error(CUresult code);
  CUresult code() const { return code_; }

 private:
  CUresult code_;
};

inline void Check(CUresult result) {
  if (result != kSuccess) throw Error(result);
}

}  // namespace attnfuzz::cuda
