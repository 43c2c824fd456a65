// How each kernel stands now: its error against length, and against the other kernels.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "base/json_text.h"
#include "cases/dtype.h"
#include "history/entries.h"

namespace attnfuzz {

// The passing results of one kernel's latest replay, and a bounded sample of those of its latest search.
struct Latest {
  struct Row {
    DType dtype;
    bool fuzzed;
    int64_t kv_len;
    double rms, ns;
  };
  std::string kernel;
  std::unordered_map<int64_t, Row> rows;  // By case id.
};

// `entries` are one kernel's, oldest code first.
Latest ReadLatest(const Database& database, const std::vector<Entry>& entries);

// A list of {dtype, source, bins}. A bin is {kv_len, cases, low, median, high}: percentiles of rms up to that length.
json LengthsJson(const Latest& latest);

// A list of {dtype, kernel, baseline, cases, rms, rms_ratio, time_ratio}. The baseline is the kernel that shares the
// most cases, and others are measured against it on the cases that both have. Those left over form further groups.
json SideBySideJson(const std::vector<Latest>& kernels);

}  // namespace attnfuzz
