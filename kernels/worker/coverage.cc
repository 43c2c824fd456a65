// The worker stands in for the sanitizer runtime: an instrumented plugin registers its counters here as it loads.
#include "kernels/worker/coverage.h"

#include <algorithm>
#include <span>

namespace {

std::vector<std::span<uint8_t>>& Counters() {
  static std::vector<std::span<uint8_t>> counters;
  return counters;
}

}  // namespace

extern "C" {

void __sanitizer_cov_8bit_counters_init(uint8_t* begin, uint8_t* end) {
  if (std::ranges::count(Counters(), begin, &std::span<uint8_t>::data) == 0) Counters().emplace_back(begin, end);
}

// The other hooks that -fsanitize=fuzzer-no-link calls. They only have to exist.
void __sanitizer_cov_pcs_init() {}
void __sanitizer_cov_trace_pc_indir() {}
void __sanitizer_cov_trace_switch() {}
void __sanitizer_cov_trace_cmp1() {}
void __sanitizer_cov_trace_cmp2() {}
void __sanitizer_cov_trace_cmp4() {}
void __sanitizer_cov_trace_cmp8() {}
void __sanitizer_cov_trace_const_cmp1() {}
void __sanitizer_cov_trace_const_cmp2() {}
void __sanitizer_cov_trace_const_cmp4() {}
void __sanitizer_cov_trace_const_cmp8() {}
thread_local uintptr_t __sancov_lowest_stack;
}

namespace attnfuzz {

std::vector<uint32_t> TakeCoverage() {
  std::vector<uint32_t> hits;
  uint32_t index = 0;
  for (const std::span<uint8_t> counters : Counters()) {
    for (uint8_t& count : counters) {
      if (count != 0) {
        hits.push_back(index << 8 | count);
        count = 0;
      }
      ++index;
    }
  }
  return hits;
}

}  // namespace attnfuzz
