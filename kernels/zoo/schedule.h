// In what order the zoo's kernel takes in a sequence's keys. Any order is within the budget, so the faults here change
// nothing but the last bits.
#pragma once

#include <random>

#include "kernels/zoo/variant.h"

namespace attnfuzz::kernel::zoo {

struct Schedule {
  int64_t key_tile, splits;
  bool backwards;
  int64_t prefix_tiles = -1;  // If not negative, these are one split and the rest another.

  int64_t SplitOf(int64_t tile, int64_t tiles) const {
    return prefix_tiles >= 0 ? int64_t{tile >= prefix_tiles} : tile / ((tiles + splits - 1) / splits);
  }
};

Schedule ScheduleFor(const Job& job, int64_t b);

// Stands in for the chance that decides which block of a GPU runs first.
std::minstd_rand& Scheduler();

}  // namespace attnfuzz::kernel::zoo
