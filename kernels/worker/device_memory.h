// Memory on a CUDA device, whose context must be current. Constructors throw cuda::Error.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cases/layout/frame.h"
#include "kernels/worker/device_api.h"

namespace attnfuzz::cuda {

// `extents` rise. Joins those that lie at most `gap` bytes apart.
std::vector<Extent> Merged(std::span<const Extent> extents, int64_t gap);

// A range of addresses, aligned to at least 256 bytes.
class Memory {
 public:
  static std::unique_ptr<Memory> Whole(int64_t bytes);

  // Has memory only behind the pages that `extents` touch, since far strides span tens of gigabytes. Whole on a device
  // that cannot map pages.
  static std::unique_ptr<Memory> Sparse(CUdevice device, int64_t bytes, std::span<const Extent> extents);

  Memory(const Memory&) = delete;
  ~Memory();

  CUdeviceptr address() const { return address_; }
  int64_t bytes() const { return bytes_; }

 private:
  Memory(int64_t bytes, bool sparse) : bytes_(bytes), sparse_(sparse) {}
  void Map(const Extent& pages, const CUmemAllocationProp& properties);

  CUdeviceptr address_ = 0;
  int64_t bytes_;
  bool sparse_;
  std::vector<Extent> mapped_;
};

}  // namespace attnfuzz::cuda
