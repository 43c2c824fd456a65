#include "history/report/timeline.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>
#include <span>

#include "cases/recipe/domain.h"
#include "history/drift/ancestry.h"
#include "history/drift/compare.h"
#include "history/report/geometric_mean.h"

namespace attnfuzz {
namespace {

struct Tracked {
  size_t index;  // Among all the kernel's entries.
  Snapshot snapshot;
};

// A figure of one case. It is not positive if the case has none.
using Measure = std::function<double(const Sample&)>;

Measure RmsOf(OutputId output) {
  return [output](const Sample& sample) { return sample.outcome ? sample.outcome->figures[output].rms : 0; };
}

double ReplayedNs(const Sample& sample) {
  return sample.outcome && sample.outcome->verdict < Verdict::kRefused ? static_cast<double>(sample.outcome->ns) : 0;
}

double BenchedNs(const Sample& sample) {
  std::vector<Repetition> repetitions = sample.repetitions;
  std::ranges::sort(repetitions, {}, &Repetition::ns);
  return repetitions.empty() ? 0 : repetitions[repetitions.size() / 2].ns;
}

// Each case is paired with its own first value, so that equal outputs give equal points, whichever cases come and go
// between them. A case that joins later starts on the line. Runs that have less than a quarter of the cases of the
// fullest one are of another suite, and are left out.
json Series(const std::vector<Tracked>& runs, const Measure& measure, DType dtype) {
  std::vector<std::map<uint64_t, double>> values(runs.size());
  size_t fullest = 0;
  for (size_t n = 0; n < runs.size(); ++n) {
    for (const auto& [id, sample] : runs[n].snapshot.samples) {
      const double value = sample.c->dtype == dtype ? measure(sample) : 0;
      if (value > 0 && std::isfinite(value)) values[n][id] = value;
    }
    if (values[n].size() >= values[fullest].size()) fullest = n;
  }
  json points = json::array();
  if (runs.empty() || values[fullest].empty()) return points;
  std::map<uint64_t, double> firsts;  // Each over the line's value at the time.

  for (size_t n = 0; n < runs.size(); ++n) {
    const auto shared =
        std::ranges::count_if(values[n], [&](const auto& item) { return values[fullest].contains(item.first); });
    if (4 * shared < std::ssize(values[fullest])) continue;
    GeometricMean paired, all;
    for (const auto& [id, value] : values[n]) {
      all.Add(value);
      if (const auto first = firsts.find(id); first != firsts.end()) paired.Add(value / first->second);
    }
    const double line = paired.count() > 0 ? paired.value() : all.value();
    for (const auto& [id, value] : values[n]) firsts.emplace(id, value / line);
    points.push_back({{"entry", runs[n].index}, {"value", line}, {"cases", all.count()}});
  }
  return points;
}

json SeriesByDType(const std::vector<Tracked>& runs, const Measure& measure) {
  json series = json::object();
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
    json points = Series(runs, measure, dtype);
    if (!points.empty()) series[std::string(Name(dtype))] = std::move(points);
  }
  return series;
}

// The nearest of `earlier` that has half of the run's cases, or else the nearest that has any.
const Tracked* Predecessor(const Snapshot& run, std::span<const Tracked> earlier, Metrics metrics) {
  const Tracked* partial = nullptr;
  for (const Tracked& other : earlier | std::views::reverse) {
    if (!(metrics.error ? MayPair : TimesCompare)(run.entry, other.snapshot.entry)) continue;
    size_t shared = 0;
    for (const auto& [id, sample] : run.samples) shared += other.snapshot.samples.count(id);
    if (shared > 0 && 2 * shared >= run.samples.size()) return &other;
    if (shared > 0 && partial == nullptr) partial = &other;
  }
  return partial;
}

json ChangeJson(const Change& change, const Snapshot& after) {
  const Domain slice = Domain::Parse(change.slice);
  std::set<std::string> dtypes;  // The charts that get its mark.
  for (const auto& [id, sample] : after.samples) {
    if (slice.Contains(*sample.c)) dtypes.emplace(Name(sample.c->dtype));
  }
  return {{"metric", change.metric},    {"ratio", change.factor}, {"worse", change.worse},
          {"text", ChangeText(change)}, {"cases", change.cases},  {"dtypes", dtypes}};
}

bool HasBeenUnsteady(const std::vector<Tracked>& runs) {
  std::map<int64_t, const Snapshot*> snapshots;
  std::vector<Entry> entries;
  for (const Tracked& run : runs) snapshots[entries.emplace_back(run.snapshot.entry).id] = &run.snapshot;
  return IsUnsteady(entries, [&](const Entry& entry) -> const Snapshot& { return *snapshots.at(entry.id); });
}

void AddSteps(const std::vector<Tracked>& runs, Metrics metrics, std::vector<json>& steps) {
  for (size_t n = 1; n < runs.size(); ++n) {
    const Tracked* before = Predecessor(runs[n].snapshot, std::span(runs).first(n), metrics);
    if (before == nullptr) continue;
    const Comparison comparison = Compare(before->snapshot, runs[n].snapshot, metrics);
    json changes = json::array();
    for (const Change& change : comparison.changes) changes.push_back(ChangeJson(change, runs[n].snapshot));
    steps.push_back(
        {{"before", before->index}, {"after", runs[n].index}, {"notes", comparison.notes}, {"changes", changes}});
  }
}

}  // namespace

json TimelineJson(SnapshotReader& reader, const std::vector<Entry>& entries) {
  std::vector<Tracked> pinned, benched;
  for (size_t n = 0; n < entries.size(); ++n)
    if (IsTracked(entries[n])) (entries[n].has_timings ? benched : pinned).push_back({n, reader.Read(entries[n])});
  std::vector<json> steps;
  AddSteps(pinned, {.error = true, .time = true, .unsteady = HasBeenUnsteady(pinned)}, steps);
  AddSteps(benched, {.error = false, .time = true}, steps);
  std::ranges::sort(steps, {}, [](const json& step) { return step.at("after").get<size_t>(); });

  const json error = SeriesByDType(pinned, RmsOf(kOut));
  json gradients = json::array();
  for (const Output& output : kGradients) {
    if (json series = SeriesByDType(pinned, RmsOf(output.id)); !series.empty())
      gradients.push_back({{"output", output.name}, {"error", std::move(series)}});
  }
  std::vector<Tracked>& timed = benched.empty() ? pinned : benched;
  const size_t last = timed.empty() ? 0 : timed.back().index;
  std::erase_if(timed, [&](const Tracked& run) { return !TimesCompare(entries[run.index], entries[last]); });
  return {{"error", error},
          {"gradients", gradients},
          {"time", SeriesByDType(timed, benched.empty() ? ReplayedNs : BenchedNs)},
          {"benched", !benched.empty()},
          {"steps", steps}};
}

}  // namespace attnfuzz
