// One process's view of the memory that the harness shares with a worker.
#pragma once

#include <cstddef>
#include <cstdint>

namespace attnfuzz {

// A call that needs more than kKeptBytes gets a mapping of its own. Far strides touch pages all over hundreds of
// gigabytes, and a mapping that lasted would gather page tables all night, which the system then walks after each call.
class ArenaMapping {
 public:
  static constexpr int64_t kKeptBytes = int64_t{1} << 26;

  // The first `bytes` of the file, or null with errno set. An earlier result stays valid only if it was for the same
  // size, of at most kKeptBytes.
  std::byte* Cover(int fd, int64_t bytes);

  // Ends a call. Returns whether it had a mapping of its own.
  bool Release();

 private:
  struct Region {
    Region() = default;
    Region(const Region&) = delete;
    ~Region() { Unmap(); }
    void Unmap();

    void* base = nullptr;
    int64_t size = 0;
  };

  Region kept_, large_;
};

}  // namespace attnfuzz
