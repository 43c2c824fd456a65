// Edge counters of plugins built with -fsanitize-coverage=inline-8bit-counters or -fsanitize=fuzzer-no-link.
#pragma once

#include <cstdint>
#include <vector>

namespace attnfuzz {

// The edges hit since the last call, each as (index << 8 | count).
std::vector<uint32_t> TakeCoverage();

}  // namespace attnfuzz
