// Runs the threads of one block as fibers.
#pragma once

#include <functional>

#include "tests/cuda_emulator/device.h"

namespace attnfuzz::emulator {

inline constexpr size_t kMostSharedBytes = 163 << 10;

// The block is the one that blockIdx and blockDim describe. `seed` orders its warps and lanes. Not reentrant.
cudaError_t RunBlock(const std::function<void()>& thread, size_t shared_bytes, uint64_t seed);

}  // namespace attnfuzz::emulator
