#include "history/bench/repetitions.h"

#include <benchmark/benchmark.h>

#include <exception>
#include <sstream>

namespace attnfuzz {
namespace {

// The kernel runs in another process, so this one's CPU time says nothing of it. Tools that read the report, such as
// compare.py, get the kernel's time in both columns, and names without the counts, which differ from run to run.
class Reporter : public benchmark::JSONReporter {
 public:
  void ReportRuns(const std::vector<Run>& runs) override {
    std::vector<Run> restated = runs;
    // They would also take a repetition that never ran for one of no time.
    std::erase_if(restated, [](const Run& run) { return !run.counters.contains("calibration_ns"); });
    for (Run& run : restated) {
      run.cpu_accumulated_time = run.real_accumulated_time;
      run.run_name.iterations.clear();
      run.run_name.repetitions.clear();
    }
    JSONReporter::ReportRuns(restated);
  }
};

// Flags win over the library's BENCHMARK_* environment variables, which are meant for the user's own benchmarks.
void Initialize() {
  static std::string words[] = {"attnfuzz",
                                "--benchmark_enable_random_interleaving=true",
                                "--benchmark_filter=.",
                                "--benchmark_out=",
                                "--benchmark_list_tests=false",
                                "--benchmark_min_warmup_time=0"};
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  int count = static_cast<int>(arguments.size());
  benchmark::Initialize(&count, arguments.data());
}

void Repeat(benchmark::State& state, const Series& series, std::exception_ptr& failure) {
  std::optional<Repetition> repetition;
  try {
    if (!failure) repetition = series.repeat();
  } catch (...) {
    failure = std::current_exception();  // The library is not written to be unwound.
  }
  // Even a repetition that is skipped must count its iterations, or the library's statistics abort.
  while (state.KeepRunningBatch(series.calls))
    state.SetIterationTime(repetition ? 1e-9 * repetition->ns * series.calls : 0);
  if (!repetition) return state.SkipWithError("stopped");
  state.SetLabel(series.label.c_str());
  state.SetBytesProcessed(static_cast<int64_t>(series.cost.bytes * series.calls));
  state.counters["flops_per_second"] = {series.cost.flops * series.calls, benchmark::Counter::kIsRate};
  state.counters["calibration_ns"] = repetition->calibration_ns;
}

}  // namespace

std::string RunInterleaved(const std::vector<Series>& all) {
  Initialize();
  std::exception_ptr failure;
  for (const Series& series : all) {
    benchmark::RegisterBenchmark(series.name.c_str(), [&](benchmark::State& state) { Repeat(state, series, failure); })
        ->UseManualTime()
        ->Unit(benchmark::kNanosecond)
        ->Iterations(series.calls)
        ->Repetitions(static_cast<int>(series.repetitions));
  }
  std::ostringstream text;
  Reporter reporter;
  reporter.SetOutputStream(&text);
  benchmark::RunSpecifiedBenchmarks(&reporter);
  benchmark::ClearRegisteredBenchmarks();
  if (failure) std::rethrow_exception(failure);
  return text.str();
}

}  // namespace attnfuzz
