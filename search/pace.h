// How long a kernel takes for the size of its cases.
#pragma once

#include "cases/recipe/case.h"

namespace attnfuzz {

// Of one core, in the oracle or in a tuned kernel.
inline constexpr double kWorkPerSecond = 1e10;

class Pace {
 public:
  // `effort` is the case's Work with the overhead of its calls.
  void Add(const Case& c, double effort, double seconds);

  // Whether it takes far longer than the oracle, as an interpreter or a simulator does.
  bool IsSlow() const;

  // A case's Work. A slow kernel may instead take its time for each tile, however empty, and then that counts.
  double Cost(const Case& c) const;

  // For the kernel and the oracle together.
  double SecondsPerCost() const;

 private:
  double seconds_ = 0, effort_ = 0, work_ = 0, tiles_ = 0;
};

}  // namespace attnfuzz
