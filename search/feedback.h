// What tells libFuzzer that a case is worth mutating further.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "harness/trial.h"

namespace attnfuzz {

struct Feedback {
  bool error = false;  // A higher share of the budget within a class of cases. No measurement has shown a gain.
  bool shape = true;   // Combinations of classes that no case has had.
  bool edges = true;   // A new path through an instrumented plugin.

  bool Any() const { return error || shape || edges; }

  // "none", or names separated by commas. Throws InputError.
  static Feedback Parse(const std::string& text);

  static constexpr size_t kCounters = 1 << 15;

  // Adds the counters that a result earns, those of edges in the second half. `kernel` keeps the kernels of one run
  // apart.
  void Reward(std::vector<uint16_t>& earned, size_t kernel, const Case& c, const Result& result) const;
};

}  // namespace attnfuzz
