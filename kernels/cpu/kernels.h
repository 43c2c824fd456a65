// The bundled CPU kernels. Each takes a checked Problem whose cache already holds the new keys, and writes out and lse.
// A row that sees no key gets zeros and an LSE of -infinity, or of its sink.
#pragma once

#include "kernels/common/gradients.h"

namespace attnfuzz::kernel {

// The definition of attention, one row at a time in f32.
void AttendMath(const Problem& p);

enum class Tiling {
  kFastest,
  // A row's arithmetic depends on nothing but its query and the keys that it sees: each query has a lane to itself,
  // however few there are, and tiles of keys start at multiples of their size, wherever the queries' keys do.
  kInvariant,
};

// Tiled online softmax over `splits` equal shares of each sequence's keys, which are then merged in f32.
void AttendFlash(const Problem& p, Tiling tiling, int64_t splits);

// Its backward pass, from the out and lse that it wrote.
void DifferentiateFlash(const Problem& p, Tiling tiling, const Gradients& g);

}  // namespace attnfuzz::kernel
