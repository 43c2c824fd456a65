#include "kernels/worker/device_memory.h"

#include <algorithm>

namespace attnfuzz::cuda {

std::vector<Extent> Merged(std::span<const Extent> extents, int64_t gap) {
  std::vector<Extent> merged;
  for (const Extent& extent : extents) {
    if (merged.empty() || extent.begin > merged.back().begin + merged.back().size + gap) {
      merged.push_back(extent);
    } else {
      merged.back().size = std::max(merged.back().size, extent.begin + extent.size - merged.back().begin);
    }
  }
  return merged;
}

std::unique_ptr<Memory> Memory::Whole(int64_t bytes) {
  std::unique_ptr<Memory> memory(new Memory(bytes, false));
  Check(Api().cuMemAlloc(&memory->address_, std::max<int64_t>(bytes, 1)));
  return memory;
}

std::unique_ptr<Memory> Memory::Sparse(CUdevice device, int64_t bytes, std::span<const Extent> extents) {
  const CUmemAllocationProp properties{.location = {.id = device}};
  size_t granularity = 0;
  if (Api().cuMemGetAllocationGranularity(&granularity, &properties, kLeastGranularity) != kSuccess)
    return Whole(bytes);
  const auto page = static_cast<int64_t>(granularity);
  const auto round_up = [&](int64_t at) { return (at + page - 1) / page * page; };
  std::vector<Extent> pages;
  for (const Extent& extent : extents) {
    const int64_t begin = extent.begin / page * page;
    pages.push_back({begin, round_up(extent.begin + extent.size) - begin});
  }
  std::unique_ptr<Memory> memory(new Memory(round_up(bytes), true));
  if (Api().cuMemAddressReserve(&memory->address_, memory->bytes_, 0, 0, 0) != kSuccess) return Whole(bytes);
  for (const Extent& run : Merged(pages, 0)) memory->Map(run, properties);
  return memory;
}

void Memory::Map(const Extent& pages, const CUmemAllocationProp& properties) {
  CUmemGenericAllocationHandle handle = 0;
  Check(Api().cuMemCreate(&handle, pages.size, &properties, 0));
  const CUresult result = Api().cuMemMap(address_ + pages.begin, pages.size, 0, handle, 0);
  Api().cuMemRelease(handle);  // The memory lasts while it is mapped.
  Check(result);
  mapped_.push_back(pages);
  const CUmemAccessDesc access{.location = properties.location};
  Check(Api().cuMemSetAccess(address_ + pages.begin, pages.size, &access, 1));
}

// Freeing fails only in a dead context, which goes with the process.
Memory::~Memory() {
  if (address_ == 0) return;
  for (const Extent& pages : mapped_) Api().cuMemUnmap(address_ + pages.begin, pages.size);
  sparse_ ? Api().cuMemAddressFree(address_, bytes_) : Api().cuMemFree(address_);
}

}  // namespace attnfuzz::cuda
