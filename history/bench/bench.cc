#include "history/bench/bench.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>
#include <set>

#include "cases/recipe/case_text.h"
#include "cases/recipe/restate.h"
#include "cases/values/codes.h"
#include "cases/values/expand.h"
#include "harness/entry.h"
#include "harness/interrupt.h"
#include "history/bench/calibration.h"
#include "history/bench/repetitions.h"

namespace attnfuzz {
namespace {

constexpr double kWarmUpSeconds = 0.05, kSecondsPerSeries = 1, kMaxCalls = 1e7;
constexpr int64_t kMinRepetitions = 10, kMaxRepetitions = 200;

double QuantileNs(const std::vector<Repetition>& repetitions, double share) {
  if (repetitions.empty()) return std::nan("");
  std::vector<double> times(repetitions.size());
  std::ranges::transform(repetitions, times.begin(), &Repetition::ns);
  std::ranges::sort(times);
  const double place = share * static_cast<double>(times.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(times[below], times[std::min(below + 1, times.size() - 1)], place - std::floor(place));
}

std::optional<std::string> ObjectionToTiming(const Kernel& kernel, const Case& c) {
  return c.storage.invalid != Invalid::kNone ? "the call is invalid" : Trial(c).Objection(kernel);
}

Tensor Negated(const Tensor& tensor) {
  const Tensor negated = tensor.As(tensor.dtype);
  const int64_t size = SizeOf(tensor.dtype);
  for (int64_t n = 1; n <= negated.Count(); ++n) negated.data[n * size - 1] ^= std::byte{0x80};
  return negated;
}

// Takes one kernel and one case from the check to the last repetition.
class Timer {
 public:
  Timer(Kernel& kernel, size_t entry, const Case& c, RunWriter& run)
      : kernel_(kernel), run_(run), measurement_{.kernel = entry, .c = c} {}

  Measurement& measurement() { return measurement_; }
  bool live() const { return measurement_.status == Measurement::kTimed; }

  // Judges the output, and keeps the call if it is right.
  void Check(Trial& trial) {
    if (const auto objection = ObjectionToTiming(kernel_, trial.c())) {
      run_.AddSkipped(measurement_.kernel);
      return Stop(Measurement::kSkipped, *objection);
    }
    const Result result = trial.Run(kernel_).value();
    run_.AddPinned(measurement_.kernel, trial.c(), OutcomeOf(result));
    if (IsFailure(result.verdict)) {
      trial.Confirm(kernel_, result);
      return Stop(Measurement::kFailed, fmt::format("{}: {}", Name(result.verdict), result.Detail()));
    }
    if (result.verdict == Verdict::kRefused) {
      return Stop(result.Fails(kernel_.settings()) ? Measurement::kFailed : Measurement::kSkipped,
                  "refused: " + result.message);
    }
    if (result.verdict != Verdict::kPass) return Stop(Measurement::kSkipped, "the verdict is undecided");

    measurement_.cost = CostOf(trial.calls().back().attention);
    work_ = trial.work();
    Use(trial.calls().back());
  }

  // Runs until the kernel has settled, and sizes the repetitions by the fastest time seen. Returns their number.
  int64_t WarmUp(const BenchOptions& options) {
    const double least_calls = kernel_.target().python ? 2 : 1;  // A lone call in Python gets poisoned memory.
    measurement_.calls = static_cast<int32_t>(least_calls);
    double fastest = HUGE_VAL;
    const double end = Now() + kWarmUpSeconds;
    for (int round = 0; round < 3 || Now() < end; ++round) {
      const std::optional<double> ns = TimeCall();
      if (!ns) return 0;
      fastest = std::min(fastest, 1e-9 * std::max(*ns, 1.0));
      measurement_.calls = static_cast<int32_t>(std::clamp(options.seconds / fastest, least_calls, kMaxCalls));
    }
    const auto fitting = static_cast<int64_t>(kSecondsPerSeries / (fastest * measurement_.calls));
    return options.repetitions.value_or(std::clamp(fitting, kMinRepetitions, kMaxRepetitions));
  }

  std::optional<Repetition> Repeat() {
    if (!live()) return std::nullopt;
    if (const size_t done = measurement_.repetitions.size(); done == 0 || std::has_single_bit(done)) Refresh();
    const double before = TimeCalibrationLoad();
    const std::optional<double> ns = TimeCall();
    if (!ns) return std::nullopt;
    // A stall in the load itself says nothing of the machine's speed, and seldom hits both.
    return measurement_.repetitions.emplace_back(Repetition{*ns, std::min(before, TimeCalibrationLoad())});
  }

 private:
  void Stop(Measurement::Status status, std::string reason) {
    measurement_.status = status;
    measurement_.reason = std::move(reason);
    measurement_.repetitions.clear();
  }

  void Use(const Call& call) {
    const Case& c = measurement_.c;
    trial_.emplace(std::vector{call});
    right_hash_.reset();
    call_ = RestateCall(call, c, Restate(c, kernel_.descriptor().domain).value());
    call_.params = WithParams(c, kernel_.settings()).params;
  }

  // Other values under the same mask, so that an output kept from an earlier call is wrong and the work is the same.
  // Some values do not depend on the seed, so V also changes its sign each time.
  void Refresh() {
    Case c = measurement_.c;
    c.seed = (c.seed + ++refreshes_) % (int64_t{1} << 53);
    Case plain = c;
    plain.kv_dtype = plain.q_dtype = Encoded::kNo;
    Call call = Expand(plain);
    Attention& a = call.attention;
    a.mask = trial_->calls()[0].attention.mask;
    a.blocks = trial_->calls()[0].attention.blocks;
    a.indices = trial_->calls()[0].attention.indices;
    if (refreshes_ % 2 == 1 && c.storage.v_in_k) {  // K changes its sign with V, and Q keeps the scores as they are.
      a.q = Negated(a.q);
      a.k = Negated(a.k);
      a.v = a.k.Slice(3, 0, a.v_dim());
    } else if (refreshes_ % 2 == 1) {
      a.v = Negated(a.v);
    }
    QuantizeKeys(c, call);
    QuantizeQueries(c, call);
    Use(call);
  }

  // Judges the last output of a repetition, unless it has the bits of one that passed.
  bool IsRight(const Outputs& outputs) {
    Result result{{.output_hash = HashOutput(trial_->calls()[0].attention, outputs)}};
    if (result.output_hash == right_hash_) return true;
    trial_->Check(0, outputs, kernel_, &result);
    if (!IsFailure(result.verdict)) {
      right_hash_ = result.output_hash;
      return true;
    }
    trial_->Confirm(kernel_, result);
    Fail(result, fmt::format("{}: {}", Name(result.verdict), result.Detail()));
    return false;
  }

  void Fail(const Result& result, const std::string& why) {
    run_.AddPinned(measurement_.kernel, measurement_.c, OutcomeOf(result));
    Stop(Measurement::kFailed, fmt::format("when called again{}: {}", refreshes_ > 0 ? " with other values" : "", why));
    measurement_.again = true;
  }

  // The nanoseconds of one call among measurement_.calls.
  std::optional<double> TimeCall() {
    const Response response = kernel_.Invoke(call_, work_, {Patience::kLong, measurement_.calls});
    if (response.kind == Response::kNoRoom) {
      Stop(Measurement::kSkipped, response.message);
      return std::nullopt;
    }
    if (const auto behavior = VerdictByBehavior(response, Step::kWithinBudget)) {
      Fail({{.verdict = behavior->first}}, behavior->second);
      return std::nullopt;
    }
    return IsRight(response.outputs) ? std::optional(static_cast<double>(response.ns) / measurement_.calls)
                                     : std::nullopt;
  }

  Kernel& kernel_;
  RunWriter& run_;
  Measurement measurement_;
  Call call_;  // As the kernel gets it.
  std::optional<Trial> trial_;
  std::optional<uint64_t> right_hash_;
  int64_t refreshes_ = 0;
  double work_ = 0;
};

void CheckAll(const std::vector<Kernel*>& kernels, const std::vector<Case>& cases, RunWriter& run,
              std::deque<Timer>& timers) {
  std::set<uint64_t> seen;
  for (const Case& c : cases) {
    if (!seen.insert(CaseId(c)).second) continue;
    Trial trial(c);
    for (size_t n = 0; n < kernels.size(); ++n) {
      timers.emplace_back(*kernels[n], n, c, run).Check(trial);
      run.FlushIfDue();
    }
  }
}

std::string TimeAll(const std::vector<Kernel*>& kernels, std::deque<Timer>& timers, const BenchOptions& options,
                    RunWriter& run) {
  std::vector<Series> all;
  int64_t done = 0, planned = 0;
  for (Timer& timer : timers) {
    const int64_t repetitions = timer.live() ? timer.WarmUp(options) : 0;
    run.FlushIfDue();
    if (repetitions == 0) continue;
    planned += repetitions;
    const Measurement& m = timer.measurement();
    const auto repeat = [&]() -> std::optional<Repetition> {
      options.progress(done++, planned);
      run.FlushIfDue();
      try {
        return WasInterrupted() ? std::nullopt : timer.Repeat();
      } catch (const Interrupted&) {
        return std::nullopt;  // The report of the repetitions so far is still wanted.
      }
    };
    all.push_back({fmt::format("{}/{}", kernels[m.kernel]->name(), IdText(CaseId(m.c))), Describe(m.c), m.calls,
                   repetitions, m.cost, repeat});
  }
  return all.empty() ? "" : RunInterleaved(all);
}

void Store(const std::vector<Measurement>& measurements, const Database& database, RunWriter& run) {
  run.Flush();  // Writes the cases that the timings refer to.
  Transaction transaction(database);
  Statement insert = database.Query("INSERT INTO _timing VALUES (?, ?, ?, ?, ?, ?)");
  for (const Measurement& m : measurements) {
    const uint64_t id = CaseId(m.c);
    int number = 0;
    for (const Repetition& repetition : m.repetitions)
      insert.With(run.entry_id(m.kernel), id, number++, m.calls, repetition.ns, repetition.calibration_ns).Run();
  }
  transaction.Commit();
}

}  // namespace

double Measurement::MedianNs() const { return QuantileNs(repetitions, 0.5); }

double Measurement::Spread() const {
  return (QuantileNs(repetitions, 0.75) - QuantileNs(repetitions, 0.25)) / MedianNs();
}

BenchReport Bench(const std::vector<Kernel*>& kernels, const std::vector<Case>& cases, const BenchOptions& options,
                  const Database& database, RunWriter& run) {
  BenchReport report;
  std::deque<Timer> timers;
  run.SetSuite(cases);
  try {
    CheckAll(kernels, cases, run, timers);
    report.benchmark_json = TimeAll(kernels, timers, options, run);
    report.interrupted = WasInterrupted();
  } catch (const Interrupted&) {
    report.interrupted = true;
  }
  for (Timer& timer : timers) {
    Measurement& m = report.measurements.emplace_back(std::move(timer.measurement()));
    if (m.status == Measurement::kTimed && m.repetitions.empty()) {
      m.status = Measurement::kSkipped;
      m.reason = "interrupted";
    }
  }
  Store(report.measurements, database, run);
  return report;
}

}  // namespace attnfuzz
