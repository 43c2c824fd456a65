// Timing kernels on cases, once their outputs are known to be right.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "db/run_writer.h"
#include "harness/kernel.h"
#include "history/bench/cost.h"
#include "history/drift/snapshot.h"

namespace attnfuzz {

struct BenchOptions {
  // Absent: as many as fit in a fixed time, within bounds.
  std::optional<int64_t> repetitions;
  // The length of a repetition. Short ones let most fall between the machine's disturbances.
  double seconds = 0.004;
  // Called often, with the repetitions done and planned.
  std::function<void(int64_t, int64_t)> progress = [](int64_t, int64_t) {};
};

// One kernel on one case.
struct Measurement {
  enum Status { kTimed, kSkipped, kFailed };

  size_t kernel = 0;  // An index into the kernels.
  Case c;
  Status status = kTimed;
  std::string reason;  // Why it was not timed.
  bool again = false;  // It passed once, and failed only in the calls for timing.

  Cost cost;
  int32_t calls = 0;  // In a repetition.
  std::vector<Repetition> repetitions;

  double MedianNs() const;
  double Spread() const;  // The range between the quartiles, over the median.
};

struct BenchReport {
  std::vector<Measurement> measurements;  // By case, then by kernel.
  std::string benchmark_json;             // Google Benchmark's own report. Empty if nothing was timed.
  bool interrupted = false;
};

// Logs each check and each repetition to `run`, whose entries are `kernels`, and leaves the last Flush to the caller.
// A signal ends it early, with what was measured until then.
BenchReport Bench(const std::vector<Kernel*>& kernels, const std::vector<Case>& cases, const BenchOptions& options,
                  const Database& database, RunWriter& run);

}  // namespace attnfuzz
