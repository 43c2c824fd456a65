// A GPU's memory, which the jobs of a run share with each other and with other programs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace attnfuzz {

// In bytes, as a worker saw it. Both are 0 on the CPU, and on a device that does not tell.
struct GpuMemory {
  int64_t free = 0, total = 0;

  // So full that any failure may come from an allocation which nobody checked.
  bool IsFull() const { return free < total / 32; }

  // How many jobs fit, if each has this many kernels on the GPU.
  int JobsThatFit(int kernels) const;
};

// Whether a library's message says that an allocation failed.
bool SaysOutOfMemory(std::string_view message);

// The messages of a call that the kernel never got, and of one whose failure is not held against it.
std::string NotCalled(std::string_view lacking);
std::string NotJudged(std::string_view failure);

}  // namespace attnfuzz
