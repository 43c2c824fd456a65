// What tells libFuzzer that a case is worth mutating further.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "harness/trial.h"

namespace attnfuzz {

struct Feedback {
  bool error = false;  // A higher share of the budget within a class of cases. No measurement has shown a gain.
  bool shape = true;   // Combinations of classes that no case has had.
  bool edges = true;   // A new path through an instrumented plugin.

  bool Any() const { return error || shape || edges; }

  // "none", or names separated by commas. Throws InputError.
  static Feedback Parse(const std::string& text);

  // Sets the counters that a result earns, those of edges in the second half. `kernel` keeps the kernels of one run
  // apart.
  void Reward(std::span<uint8_t> counters, size_t kernel, const Case& c, const Result& result) const;
};

}  // namespace attnfuzz
