// The CUDA device on which the worker runs a plugin's kernel.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernels/wire.h"
#include "kernels/worker/device_memory.h"

namespace attnfuzz::cuda {

// It uses the device's primary context, which a plugin's own CUDA runtime shares. Methods throw cuda::Error.
class Device {
 public:
  // `name` is "cuda" or "cuda:N". With `exact_allocations`, each tensor gets an allocation that ends where it does, so
  // that compute-sanitizer sees an overrun. Tensors that overlap share one. Throws InputError, which says what is
  // missing.
  Device(const std::string& name, bool exact_allocations);

  // The GPU's name and the driver's versions.
  const std::map<std::string, std::string>& versions() const { return versions_; }

  // The bytes that are free, and those that it has in all.
  std::pair<int64_t, int64_t> FreeAndTotal() const;

  // Copies the request's frame from the arena, and returns the call with device pointers and the stream.
  attnfuzz_call Upload(DecodedRequest& request, std::byte* arena);

  // The nanoseconds that the stream spends on what `launch` gives it. Waits for every other stream too.
  int64_t Time(const std::function<void()>& launch);

  // Copies back all that Upload copied.
  void Download();

 private:
  struct Transfer {
    std::byte* host;
    CUdeviceptr device;
    int64_t bytes;
  };

  void Open(int ordinal);
  void PlaceTogether(DecodedRequest& request, std::byte* arena);
  void PlaceApart(DecodedRequest& request, std::byte* arena);

  bool exact_allocations_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
  CUevent start_ = nullptr, stop_ = nullptr;
  std::map<std::string, std::string> versions_;

  std::unique_ptr<Memory> kept_;                    // Between calls.
  std::vector<std::unique_ptr<Memory>> temporary_;  // From Upload to Download.
  std::vector<Transfer> transfers_;
};

}  // namespace attnfuzz::cuda
