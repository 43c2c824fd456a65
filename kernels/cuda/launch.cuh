// The host's side of a call: it checks the call, and launches the append, the attention and the merge.
#pragma once

#include <cuda_runtime.h>

#include <string>

#include "kernels/cuda/plan.cuh"

namespace attnfuzz::kernel::gpu {

// An instance of the attention kernel.
struct Variant {
  void (*kernel)(LaunchPlan);
  int shared_bytes;
};

struct Recipe {
  int64_t widest_head;
  Variant (*choose)(const Problem& p);
  int64_t splits = 1;
  Fault fault = Fault::kNone;
};

template <int kWidestHead>
attnfuzz_kernel Descriptor(const char* name, int32_t (*run)(const attnfuzz_call*)) {
  static const std::string kWidth = std::to_string(kWidestHead);
  static const std::string kDomain =
      std::string(kEveryCase) + " dtype=f16,bf16 head_dim<=" + kWidth + " v_dim<=" + kWidth;
  return {.size = sizeof(attnfuzz_kernel),
          .writes_lse = 1,
          .name = name,
          .run = run,
          .domain = kDomain.c_str(),
          .device = "cuda"};
}

// Returns an attnfuzz_status. It waits for the stream only to read lengths, which a dense call does not have.
// Calls share their scratch memory, so they must come one at a time and on one stream.
int32_t Serve(const attnfuzz_call* call, const Recipe& recipe);

}  // namespace attnfuzz::kernel::gpu
