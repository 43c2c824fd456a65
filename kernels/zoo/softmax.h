// The zoo's online softmax for one query.
#pragma once

#include <span>

#include "kernels/zoo/loops.h"
#include "kernels/zoo/memory.h"

namespace attnfuzz::kernel::zoo {

// One query over one split of the keys: out / sum is the answer so far, and both are relative to exp(peak).
struct Partial {
  float* out;
  float peak = -kInfinity, sum = 0;
  float first_chunk_peak = -kInfinity;
  bool skipped_tile = false;  // A whole tile of its band was hidden.
};

struct Query {
  const float* channels;
  float scale;
};

// Takes in one tile of keys, of which the query sees at least one.
void Absorb(const Job& job, Query query, const Staged& staged, Range keys, const float* bias, Partial& partial);

// Writes the row's answer to `out`, and returns its LSE. `sink` counts only if the job has sinks.
float Finish(const Job& job, std::span<Partial> splits, float sink, float* out);

}  // namespace attnfuzz::kernel::zoo
