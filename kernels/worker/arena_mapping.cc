#include "kernels/worker/arena_mapping.h"

#include <sys/mman.h>

namespace attnfuzz {

void ArenaMapping::Region::Unmap() {
  if (base != nullptr) munmap(base, size);
  base = nullptr;
  size = 0;
}

std::byte* ArenaMapping::Cover(int fd, int64_t bytes) {
  Region& region = bytes > kKeptBytes ? large_ : kept_;
  if (bytes > region.size) {
    region.Unmap();
    void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
    if (base != MAP_FAILED) {
      region.base = base;
      region.size = bytes;
    }
  }
  return static_cast<std::byte*>(region.base);
}

bool ArenaMapping::Release() {
  const bool was_large = large_.base != nullptr;
  large_.Unmap();
  return was_large;
}

}  // namespace attnfuzz
