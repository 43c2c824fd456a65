// A libcuda.so.1 for tests. Device memory is host memory apart from the arena, so an emulated kernel can use it.
//
// MOCK_CUDA_DEVICES  How many GPUs there are. Default: 1
// MOCK_CUDA_MEMORY   The bytes that each has. Default: 4 GiB
// MOCK_CUDA_TAKEN    A file with the bytes that other programs hold just now. If that is all, no context fits
// MOCK_CUDA_INIT     The error that cuInit returns
// MOCK_CUDA_NO_PAGES If 1, the device cannot map pages
// MOCK_CUDA_NS       The time between any two events. Default: that of the clock
//
// It runs no device code. Launching a function named stray_store kills the context, as does mockRaise(error), and one
// named spin never ends. An asynchronous copy lands only when the context is synchronized.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/worker/device_api.h"

namespace attnfuzz::cuda {

struct Context {
  CUdevice device;
};
struct Stream {};
struct Event {
  std::chrono::steady_clock::time_point time;
};

namespace {

constexpr CUresult kInvalidValue = 1, kNotInitialized = 3, kInvalidDevice = 101, kInvalidContext = 201,
                   kInvalidHandle = 400, kNotFound = 500, kIllegalAddress = 700, kNotSupported = 801;
constexpr size_t kPage = 1 << 21;

const std::map<CUresult, std::pair<const char*, const char*>> kErrors = {
    {kInvalidValue, {"CUDA_ERROR_INVALID_VALUE", "invalid argument"}},
    {kOutOfMemory, {"CUDA_ERROR_OUT_OF_MEMORY", "out of memory"}},
    {kInvalidContext, {"CUDA_ERROR_INVALID_CONTEXT", "invalid device context"}},
    {kIllegalAddress, {"CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered"}},
    {716, {"CUDA_ERROR_MISALIGNED_ADDRESS", "misaligned address"}},
    {719, {"CUDA_ERROR_LAUNCH_FAILED", "unspecified launch failure"}},
    {803, {"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "system has unsupported display driver / cuda driver combination"}},
};

bool initialized = false, spinning = false;
CUresult sticky = kSuccess;
thread_local Context* current = nullptr;
std::map<CUdeviceptr, size_t> allocations;
std::vector<std::pair<CUdeviceptr, std::string>> pending_copies;
size_t used = 0;

int64_t Setting(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtoll(text, nullptr, 10) : fallback;
}

void* Host(CUdeviceptr address) { return std::bit_cast<void*>(address); }

CUresult State() { return !initialized ? kNotInitialized : current == nullptr ? kInvalidContext : sticky; }

size_t TotalBytes() { return Setting("MOCK_CUDA_MEMORY", int64_t{1} << 32); }

size_t FreeBytes() {
  size_t taken = 0;
  if (const char* file = std::getenv("MOCK_CUDA_TAKEN")) std::ifstream(file) >> taken;
  return TotalBytes() - std::min(TotalBytes(), used + taken);
}

bool Fits(size_t bytes) { return bytes <= FreeBytes(); }

// The allocation that holds all of a range, or the end of the map.
auto Holder(CUdeviceptr address, size_t bytes) {
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return allocations.end();
  --found;
  return address + bytes <= found->first + found->second ? found : allocations.end();
}

CUresult CheckRange(CUdeviceptr address, size_t bytes) {
  return State() != kSuccess ? State() : Holder(address, bytes) == allocations.end() ? kInvalidValue : kSuccess;
}

CUresult Reserve(CUdeviceptr* address, size_t bytes) {
  void* base = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) return kOutOfMemory;
  *address = std::bit_cast<CUdeviceptr>(base);
  return kSuccess;
}

CUresult Forget(CUdeviceptr address) {
  const auto found = allocations.find(address);
  if (found == allocations.end()) return kInvalidValue;
  used -= found->second;
  allocations.erase(found);
  return kSuccess;
}

template <typename T>
CUresult Give(T* result, std::type_identity_t<T> value) {
  *result = value;
  return kSuccess;
}

}  // namespace

extern "C" {

void mockRaise(CUresult error) { sticky = error; }

CUresult cuInit(unsigned /*flags*/) {
  const auto result =
      static_cast<CUresult>(Setting("MOCK_CUDA_INIT", Setting("MOCK_CUDA_DEVICES", 1) == 0 ? kNoDevice : kSuccess));
  initialized = result == kSuccess;
  return result;
}

CUresult cuDriverGetVersion(int* version) { return Give(version, 12040); }

CUresult cuGetErrorName(CUresult error, const char** text) {
  return kErrors.contains(error) ? Give(text, kErrors.at(error).first) : kInvalidValue;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  return kErrors.contains(error) ? Give(text, kErrors.at(error).second) : kInvalidValue;
}

CUresult cuDeviceGetCount(int* count) {
  return initialized ? Give(count, static_cast<int>(Setting("MOCK_CUDA_DEVICES", 1))) : kNotInitialized;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return ordinal < Setting("MOCK_CUDA_DEVICES", 1) ? Give(device, ordinal) : kInvalidDevice;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "Mock GPU %d", device);
  return kSuccess;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  static std::map<CUdevice, Context> contexts;
  return !Fits(1) ? kOutOfMemory : Give(context, &(contexts[device] = {device}));
}

CUresult cuCtxSetCurrent(CUcontext context) { return Give(&current, context); }

CUresult cuCtxSynchronize() {
  while (spinning) pause();
  for (const auto& [address, bytes] : pending_copies) bytes.copy(static_cast<char*>(Host(address)), bytes.size());
  pending_copies.clear();
  return State();
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  static Stream only;
  return State() != kSuccess ? State() : Give(stream, &only);
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  static std::map<size_t, Event> events;
  return State() != kSuccess ? State() : Give(event, &events[events.size()]);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  event->time = std::chrono::steady_clock::now();
  return stream == nullptr ? kInvalidHandle : State();
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent stop) {
  const int64_t ns = Setting("MOCK_CUDA_NS", std::chrono::nanoseconds(stop->time - start->time).count());
  *milliseconds = static_cast<float>(ns) / 1e6F;
  return State();
}

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
  *free = FreeBytes();
  *total = TotalBytes();
  return State();
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
  if (State() != kSuccess) return State();
  if (bytes == 0) return kInvalidValue;
  if (!Fits(bytes) || Reserve(address, bytes) != kSuccess) return kOutOfMemory;
  mprotect(Host(*address), bytes, PROT_READ | PROT_WRITE);
  used += allocations[*address] = bytes;
  return kSuccess;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  if (allocations.contains(address)) munmap(Host(address), allocations[address]);
  return Forget(address);
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr* base, size_t* bytes, CUdeviceptr address) {
  const auto found = Holder(address, 1);
  if (found == allocations.end()) return kNotFound;
  *base = found->first;
  *bytes = found->second;
  return State();
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void* from, size_t bytes) {
  if (const CUresult error = CheckRange(to, bytes)) return error;
  std::memcpy(Host(to), from, bytes);
  return kSuccess;
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void* from, size_t bytes, CUstream /*stream*/) {
  if (const CUresult error = CheckRange(to, bytes)) return error;
  pending_copies.emplace_back(to, std::string(static_cast<const char*>(from), bytes));
  return kSuccess;
}

CUresult cuMemcpyDtoH_v2(void* to, CUdeviceptr from, size_t bytes) {
  if (const CUresult error = CheckRange(from, bytes)) return error;
  std::memcpy(to, Host(from), bytes);
  return kSuccess;
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp* /*properties*/, int /*which*/) {
  return Setting("MOCK_CUDA_NO_PAGES", 0) != 0 ? kNotSupported : Give(bytes, kPage);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t /*alignment*/, CUdeviceptr /*hint*/,
                             unsigned long long /*flags*/) {
  return bytes % kPage != 0 ? kInvalidValue : Reserve(address, bytes);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  return munmap(Host(address), bytes) == 0 ? kSuccess : kInvalidValue;
}

// A handle is its size.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  if (State() != kSuccess) return State();
  if (bytes % kPage != 0 || properties->location.id != current->device) return kInvalidValue;
  return Fits(bytes) ? Give(handle, bytes) : kOutOfMemory;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle /*handle*/) { return kSuccess; }

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long /*flags*/) {
  if (offset != 0 || bytes != handle || Holder(address, 1) != allocations.end()) return kInvalidValue;
  used += allocations[address] = bytes;
  return kSuccess;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t /*bytes*/) { return Forget(address); }

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* /*access*/, size_t /*count*/) {
  if (const CUresult error = CheckRange(address, bytes)) return error;
  return mprotect(Host(address), bytes, PROT_READ | PROT_WRITE) == 0 ? kSuccess : kOutOfMemory;
}

CUresult cuModuleLoadData(const void** module, const void* image) { return Give(module, image); }

// A function is its name.
CUresult cuModuleGetFunction(const void** function, const void* /*module*/, const char* name) {
  return Give(function, name);
}

CUresult cuLaunchKernel(const void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream, void**, void**) {
  if (State() != kSuccess) return State();
  const std::string_view name = static_cast<const char*>(function);
  if (name == "stray_store") sticky = kIllegalAddress;
  if (name == "spin") spinning = true;
  return kSuccess;
}

}  // extern "C"

#define ATTNFUZZ_SAME(name, symbol, parameters) \
  static_assert(std::is_same_v<decltype(&(symbol)), decltype(Driver::name)>);
ATTNFUZZ_DRIVER_FUNCTIONS(ATTNFUZZ_SAME)

}  // namespace attnfuzz::cuda
