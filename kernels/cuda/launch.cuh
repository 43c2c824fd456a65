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

inline std::string DomainUpTo(int64_t widest_head) {
  const std::string width = std::to_string(widest_head);
  return std::string(kEveryCase) + " dtype=f16,bf16 head_dim<=" + width + " v_dim<=" + width;
}

// Returns an attnfuzz_status. It waits for the stream only to read lengths, which a dense call does not have.
// Calls share their scratch memory, so they must come one at a time and on one stream.
int32_t Serve(const attnfuzz_call* call, const Recipe& recipe);

}  // namespace attnfuzz::kernel::gpu
