#include "history/drift/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/json_text.h"
#include "cases/recipe/case_text.h"
#include "harness/settings.h"
#include "history/drift/ancestry.h"
#include "history/drift/shifts.h"

namespace attnfuzz {
namespace {

struct Pair {
  uint64_t id;
  const Sample *before, *after;

  bool Judged() const { return before->outcome && after->outcome; }
  bool Identical() const {
    return Judged() && before->outcome->output_hash != 0 && before->outcome->output_hash == after->outcome->output_hash;
  }
};

// One metric of one pair.
struct FigurePair {
  double before, after;
  Move move;
};

using Read = std::function<std::optional<FigurePair>(const Pair&)>;

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// The least change of error that is reported, and the same for a kernel that picks its tiles anew on each start. Tiles
// set the order of the sums, which is most of the error in f32 and little of it in 16 bits.
constexpr double kLeast = 0.005, kLeastUnsteady = 0.025, kLeastUnsteadyF32 = 0.4;

double LeastError(const Pair& pair, bool unsteady) {
  return !unsteady ? kLeast : pair.after->c->dtype == DType::kF32 ? kLeastUnsteadyF32 : kLeastUnsteady;
}

FigurePair ReadRms(const OutputFigures& a, const OutputFigures& b, double least) {
  // Below 1, the error of correct rounding, the answer happens to be exact and a ratio means nothing.
  return {a.rms, b.rms, {std::log(std::max(b.rms, 1.0) / std::max(a.rms, 1.0)), 0.02, least}};
}

// A bias is signed and mostly near zero, so its own ratio is noise. It counts by what it adds to the rms error.
FigurePair ReadBias(const OutputFigures& a, const OutputFigures& b, double least) {
  const double old_square = a.bias * a.bias, new_square = b.bias * b.bias;
  const double scatter = std::max((a.rms * a.rms - old_square + b.rms * b.rms - new_square) / 2, 0.25);
  return {a.bias, b.bias, {std::log((scatter + new_square) / (scatter + old_square)) / 2, 0.02, least}};
}

// This is the worst of a few roundings in f32, so it is coarse, and may be zero.
FigurePair ReadLse(const OutputFigures& a, const OutputFigures& b, double least) {
  constexpr double kSpacing = 0x1p-23;
  const double size = std::log((b.max_error + kSpacing) / (a.max_error + kSpacing));
  return {a.max_error, b.max_error, {size, 0.2, least > kLeast ? kLeastUnsteadyF32 : 0.05}};
}

struct ErrorMetric {
  std::string name;
  OutputId output;
  decltype(&ReadRms) read;
};

std::vector<ErrorMetric> ErrorMetrics() {
  std::vector<ErrorMetric> metrics = {{"rms", kOut, ReadRms}, {"bias", kOut, ReadBias}, {"lse_error", kLse, ReadLse}};
  for (const Output& output : kGradients) {
    metrics.push_back({fmt::format("{}_rms", output.name), output.id, ReadRms});
    metrics.push_back({fmt::format("{}_bias", output.name), output.id, ReadBias});
  }
  return metrics;
}

std::optional<FigurePair> ReadError(const Pair& pair, const ErrorMetric& metric, bool unsteady) {
  if (!pair.Judged()) return std::nullopt;
  const Outcome &a = *pair.before->outcome, &b = *pair.after->outcome;
  // Such a case is reported by its verdict, and its figures would drown all others.
  if (IsFailure(a.verdict) != IsFailure(b.verdict)) return std::nullopt;
  FigurePair measurement = metric.read(a.figures[metric.output], b.figures[metric.output], LeastError(pair, unsteady));
  if (!std::isfinite(measurement.before + measurement.after + measurement.move.size)) return std::nullopt;
  if (pair.Identical()) measurement.move.size = 0;
  return measurement;
}

// Other work only ever adds time, so the fastest tenth of the repetitions tells the most.
struct Pace {
  double ns;
  double spread;  // Among those, as a logarithm. It is wide if hardly any ran undisturbed.
};

Pace PaceOf(const Sample& sample, double Repetition::* field) {
  std::vector<double> times;
  for (const Repetition& repetition : sample.repetitions) times.push_back(repetition.*field);
  std::ranges::sort(times);
  if (times.size() < 3) return {times.front(), 0.2};
  times.resize(std::max<size_t>(3, times.size() / 10));
  return {Median(times), std::log(times.back() / times.front())};
}

struct BenchPair {
  Pace before, after;
  double machine;  // How the calibration moved, as a logarithm.
};

std::optional<BenchPair> BenchOf(const Pair& pair) {
  if (pair.before->repetitions.empty() || pair.after->repetitions.empty()) return std::nullopt;
  return BenchPair{PaceOf(*pair.before, &Repetition::ns), PaceOf(*pair.after, &Repetition::ns),
                   std::log(PaceOf(*pair.after, &Repetition::calibration_ns).ns /
                            PaceOf(*pair.before, &Repetition::calibration_ns).ns)};
}

std::optional<FigurePair> ReadBench(const Pair& pair) {
  const std::optional<BenchPair> b = BenchOf(pair);
  if (!b) return std::nullopt;
  constexpr double kBetweenStarts = 0.02;  // Repetitions share a process, and so its luck with memory.
  const double noise = std::hypot(b->before.spread / 3, b->after.spread / 3, kBetweenStarts);
  return FigurePair{b->before.ns, b->after.ns, {std::log(b->after.ns / b->before.ns) - b->machine, noise}};
}

// A busy machine slows all of a run's cases together, and no kernel follows the calibration exactly.
NoiseModel BenchNoise(const std::vector<Pair>& pairs) {
  constexpr double kQuietSpread = 0.1;
  double doubt = 0, count = 0;
  for (const Pair& pair : pairs) {
    const std::optional<BenchPair> b = BenchOf(pair);
    if (!b) continue;
    doubt += 2 * std::max(std::max(b->before.spread, b->after.spread) - kQuietSpread, 0.0) + std::abs(b->machine) / 5;
    count += 1;
  }
  return {.trust = 16, .shared = 0.04 + doubt / std::max(count, 1.0), .chance = 0.02, .fewest = 1};
}

// One call with no calibration: on a busy machine, a whole run may take twice as long as the one before.
constexpr NoiseModel kReplayNoise{.shared = 0.9};

std::optional<FigurePair> ReadCall(const Pair& pair) {
  if (!pair.Judged() || pair.before->outcome->verdict != pair.after->outcome->verdict) return std::nullopt;
  const auto a = static_cast<double>(pair.before->outcome->ns), b = static_cast<double>(pair.after->outcome->ns);
  if (a <= 0 || b <= 0 || pair.after->outcome->verdict == Verdict::kRefused) return std::nullopt;
  return FigurePair{a, b, {std::log(b / a), 0.5}};
}

// With the same output, these differ only if the rules did.
bool JudgesOutput(Verdict verdict) {
  return verdict == Verdict::kPass || verdict == Verdict::kUndecided || verdict == Verdict::kOverBudget ||
         verdict == Verdict::kEmptyRow || verdict == Verdict::kInaccurate;
}

int Severity(Verdict verdict) { return IsFailure(verdict) ? kVerdictCount : static_cast<int>(verdict); }

class Comparer {
 public:
  Comparer(const Snapshot& before, const Snapshot& after) : kernel_(after.entry.info.kernel) {
    for (const auto& [id, sample] : after.samples) {
      const auto old = before.samples.find(id);
      if (old != before.samples.end()) pairs_.push_back({id, &old->second, &sample});
    }
  }

  const std::vector<Pair>& pairs() const { return pairs_; }
  std::vector<Change>& changes() { return changes_; }

  void Verdicts() {
    std::map<std::pair<Verdict, Verdict>, CaseSet> groups;
    for (size_t i = 0; i < pairs_.size(); ++i) {
      if (!pairs_[i].Judged()) continue;
      const Verdict from = pairs_[i].before->outcome->verdict, to = pairs_[i].after->outcome->verdict;
      if (from == to || (pairs_[i].Identical() && JudgesOutput(from) && JudgesOutput(to))) continue;
      groups.try_emplace({from, to}, pairs_.size()).first->second.Add(i);
    }
    for (const auto& [verdicts, marked] : groups) {
      for (const auto& [slice, moved] : Cover(Slices(), marked))
        AddVerdict(*slice, moved, verdicts.first, verdicts.second);
    }
  }

  // Returns the number of cases that have the figure.
  int64_t Figure(const std::string& metric, const Read& read, const NoiseModel& model) {
    measurements_.clear();
    std::vector<std::optional<Move>> moves;
    bool any = false;
    for (const Pair& pair : pairs_) {
      const std::optional<FigurePair>& measurement = measurements_.emplace_back(read(pair));
      moves.push_back(measurement ? std::optional(measurement->move) : std::nullopt);
      any = any || (measurement && std::abs(measurement->move.size) > std::max(kLeast, model.shared));
    }
    if (any) {
      const std::vector<Shift> shifts = FindShifts(Slices(), moves, model);
      for (const Shift& shift : shifts) AddShift(metric, shift, shift.mean - shift.margin, shift.mean + shift.margin);
      for (const double direction : {1, -1}) {
        if (metric.ends_with("rms") && !metric.starts_with(kOutputs[kDsinks].name)) AddJumps(metric, shifts, direction);
      }
    }
    return std::ranges::count_if(moves, [](const auto& move) { return move.has_value(); });
  }

 private:
  const std::vector<Slice>& Slices() {
    if (!slices_.empty()) return slices_;
    std::vector<const Case*> cases;
    for (const Pair& pair : pairs_) cases.push_back(pair.after->c.get());
    return slices_ = SlicesOf(cases);
  }

  // Shown by the smallest of the candidates.
  Change& Add(const std::string& metric, const Slice& slice, const std::vector<size_t>& candidates) {
    const Pair& pair = pairs_[std::ranges::min(candidates, {}, [&](size_t i) {
      const Case& c = *pairs_[i].after->c;
      return static_cast<double>(c.batch * c.q_heads) * static_cast<double>(c.q_len * c.kv_len);
    })];
    return changes_.emplace_back(Change{.kernel = kernel_,
                                        .metric = metric,
                                        .slice = slice.text,
                                        .case_id = pair.id,
                                        .case_line = CaseLine(*pair.after->c),
                                        .file = pair.after->file});
  }

  void AddVerdict(const Slice& slice, const CaseSet& moved, Verdict from, Verdict to) {
    Change& change = Add("verdict", slice, moved.Indices());
    for (const size_t i : slice.members.Indices()) {
      if (!pairs_[i].Judged()) continue;
      change.cases += 1;
      change.before += pairs_[i].before->outcome->verdict == Verdict::kPass ? 0 : 1;
      change.after += pairs_[i].after->outcome->verdict == Verdict::kPass ? 0 : 1;
    }
    change.factor = change.low = change.high = (1 + change.after) / (1 + change.before);
    // A failure that gives way to a verdict which proves nothing is no gain.
    change.worse = Severity(to) >= Severity(from) || (IsFailure(from) && to != Verdict::kPass);
    change.from = Name(from);
    change.to = Name(to);
    change.moved = moved.Count();
  }

  void AddShift(const std::string& metric, const Shift& shift, double low, double high) {
    std::vector<size_t> indices = shift.cases.Indices();
    std::vector<double> before, after;
    for (const size_t i : indices) {
      before.push_back(measurements_[i]->before);
      after.push_back(measurements_[i]->after);
    }
    // The example comes from the quarter that moved furthest.
    std::ranges::sort(indices, {}, [&](size_t i) { return -measurements_[i]->move.size * shift.mean; });
    indices.resize((indices.size() + 3) / 4);
    Change& change = Add(metric, *shift.slice, indices);
    change.factor = std::exp(shift.mean);
    change.low = std::exp(low);
    change.high = std::exp(high);
    change.worse = shift.mean > 0;
    change.cases = std::ssize(before);
    change.before = Median(before);
    change.after = Median(after);
  }

  // The rms of a thousand elements does not treble by chance, so even one such case is a change. The interval is the
  // range of those cases.
  void AddJumps(const std::string& metric, const std::vector<Shift>& shifts, double direction) {
    CaseSet jumped(pairs_.size());
    for (size_t i = 0; i < pairs_.size(); ++i) {
      const Case& c = *pairs_[i].after->c;
      const bool by_key = metric.starts_with("dk") || metric.starts_with("dv");
      const int64_t heads = by_key ? c.kv_heads : c.q_heads, tokens = by_key ? c.kv_len : c.q_len;
      const int64_t width = metric.starts_with("dq") || metric.starts_with("dk") ? c.head_dim : c.VDim();
      const bool steady = static_cast<double>(c.batch * heads) * static_cast<double>(tokens * width) >= 1024;
      if (steady && measurements_[i] && measurements_[i]->move.size * direction > std::log(3)) jumped.Add(i);
    }
    for (const Shift& shift : shifts) {
      if (shift.mean * direction > std::log(1.25)) jumped = jumped.Without(shift.cases);
    }
    for (const auto& [slice, cases] : Cover(Slices(), jumped)) {
      std::vector<double> sizes;
      for (const size_t i : cases.Indices()) sizes.push_back(measurements_[i]->move.size);
      AddShift(metric, {slice, cases, Median(sizes), 0}, std::ranges::min(sizes), std::ranges::max(sizes));
    }
  }

  std::string kernel_;
  std::vector<Pair> pairs_;
  std::vector<Slice> slices_;
  std::vector<std::optional<FigurePair>> measurements_;  // Of the metric in hand.
  std::vector<Change> changes_;
};

// A --param changes the calls, but not their cases. A baseline keeps no settings.
bool IsRepeat(const Entry& a, const Entry& b) {
  const auto params = [](const Entry& entry) { return Settings::ParseStored(entry.info.settings)["param"]; };
  return SameCode(a, b) && (a.run.empty() || b.run.empty() || params(a) == params(b));
}

// On any case that passes in both. Nothing if there is none.
std::optional<bool> BitsDiffer(const Snapshot& a, const Snapshot& b) {
  const auto passes = [](const Sample& sample) { return sample.outcome && sample.outcome->verdict == Verdict::kPass; };
  std::optional<bool> differ;
  for (const auto& [id, sample] : a.samples) {
    const auto other = b.samples.find(id);
    if (other == b.samples.end() || !passes(sample) || !passes(other->second)) continue;
    if (sample.outcome->output_hash != other->second.outcome->output_hash) return true;
    differ = false;
  }
  return differ;
}

}  // namespace

std::vector<std::string> MetricNames() {
  std::vector<std::string> names = {"verdict", "time"};
  for (const ErrorMetric& metric : ErrorMetrics()) names.push_back(metric.name);
  return names;
}

bool Change::Alerts(double threshold) const {
  if (metric == "verdict") {
    const Verdict old = ParseVerdict(from).value(), now = ParseVerdict(to).value();
    return IsFailure(now) || (now == Verdict::kRefused && !IsFailure(old));
  }
  return worse && factor > 1 + threshold;
}

bool TimesCompare(const Entry& a, const Entry& b) {
  return a.machine == b.machine && a.info.device == b.info.device && a.info.threads == b.info.threads;
}

bool MayPair(const Entry& a, const Entry& b) {
  const std::string &first = a.info.device, &second = b.info.device;
  return first == "cpu" || second == "cpu" || first.ends_with("interpreter") == second.ends_with("interpreter");
}

bool SameCode(const Entry& a, const Entry& b) {
  // A recording's commit says nothing of the code that made it.
  return a.command != "judge" && a.info.kernel == b.info.kernel && a.info.commit_id == b.info.commit_id &&
         CleanCommit(a.info.commit_id) == a.info.commit_id && a.info.versions == b.info.versions && TimesCompare(a, b);
}

bool IsUnsteady(std::span<const Entry> runs, const std::function<const Snapshot&(const Entry&)>& read) {
  std::map<std::string, std::vector<const Entry*>> later;  // By commit.
  const std::string* repeated = nullptr;
  for (const Entry& run : runs | std::views::reverse) {
    if (repeated != nullptr && run.info.commit_id != *repeated) continue;
    std::vector<const Entry*>& twins = later[run.info.commit_id];
    for (const Entry* twin : twins | std::views::reverse) {
      const std::optional<bool> differ = IsRepeat(run, *twin) ? BitsDiffer(read(run), read(*twin)) : std::nullopt;
      if (!differ) continue;
      if (*differ) return true;
      repeated = &run.info.commit_id;
      break;
    }
    twins.push_back(&run);
  }
  return false;
}

Comparison Compare(const Snapshot& before, const Snapshot& after, Metrics metrics) {
  Comparer comparer(before, after);
  const std::vector<Pair>& pairs = comparer.pairs();
  Comparison comparison{.paired = std::ssize(pairs),
                        .identical = std::ranges::count_if(pairs, &Pair::Identical),
                        .notes = Differences(before, after)};
  if (metrics.error) {
    const bool other_bits = std::ranges::any_of(pairs, [](const Pair& pair) {
      return pair.Judged() && !pair.Identical() && std::isfinite(pair.after->outcome->figures[kOut].rms);
    });
    const bool unsteady = other_bits && (metrics.unsteady || IsRepeat(before.entry, after.entry));
    if (unsteady) {
      comparison.notes.emplace_back(
          "one commit gave other bits on another start, so changes of error below 2.5% (f32: 50%) count as noise");
    }
    comparer.Verdicts();
    if (std::ranges::count(comparer.changes(), Name(Verdict::kRefused), &Change::to) > 0) {
      for (const auto& refusal : json::parse(after.entry.covered).value("refusals", json::array()))
        comparison.notes.push_back("refused with: " + refusal.at("message").get<std::string>());
    }
    for (const ErrorMetric& metric : ErrorMetrics())
      comparer.Figure(metric.name, [&](const Pair& pair) { return ReadError(pair, metric, unsteady); }, {});
  }
  if (metrics.time && TimesCompare(before.entry, after.entry)) {
    const NoiseModel noise = BenchNoise(pairs);
    comparison.timed = comparer.Figure("time", ReadBench, noise);
    if (noise.shared > 0.15) {
      comparison.notes.push_back(fmt::format("the machine was busy, so changes of time below {:.0f}% cannot show",
                                             100 * std::expm1(noise.shared)));
    }
    if (comparison.timed == 0) comparison.timed = comparer.Figure("time", ReadCall, kReplayNoise);
  }
  comparison.changes = std::move(comparer.changes());
  return comparison;
}

}  // namespace attnfuzz
