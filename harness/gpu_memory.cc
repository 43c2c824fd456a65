#include "harness/gpu_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/words.h"

namespace attnfuzz {

int GpuMemory::JobsThatFit(int kernels) const {
  // Estimates. A worker has a context, its libraries and a call's tensors, and the job as much for the CUDA oracle.
  constexpr int64_t kProcessBytes = int64_t{3} << 29;
  constexpr int64_t kFarBytes = int64_t{16} << 30;  // Left for whichever job has a call with far strides.
  return static_cast<int>(
      std::max<int64_t>(1, (free - std::min(kFarBytes, free / 2)) / ((kernels + 1) * kProcessBytes)));
}

bool SaysOutOfMemory(std::string_view message) {
  constexpr std::array kWords = {"out of memory",     "outofmemory",        "out_of_memory",        "_alloc_failed",
                                 "allocation_failed", "resource_exhausted", "errormemoryallocation"};
  const std::string text = Lowercase(message);
  return std::ranges::any_of(kWords, [&](const char* word) { return text.find(word) != std::string::npos; });
}

std::string NotCalled(std::string_view lacking) {
  return fmt::format("not called: the GPU has too little free memory for {}", lacking);
}

std::string NotJudged(std::string_view failure) {
  return fmt::format("not judged, as the GPU has too little free memory: {}", failure);
}

}  // namespace attnfuzz
