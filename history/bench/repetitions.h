// Running repetitions under Google Benchmark, which interleaves them at random.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "history/bench/bench.h"

namespace attnfuzz {

struct Series {
  std::string name, label;
  int32_t calls = 1;  // In a repetition.
  int64_t repetitions = 1;
  Cost cost;
  // Makes one repetition. Empty ends the series.
  std::function<std::optional<Repetition>()> repeat;
};

// Returns Google Benchmark's JSON. An exception from a repetition ends every series, and is thrown on.
std::string RunInterleaved(const std::vector<Series>& all);

}  // namespace attnfuzz
