#include "history/drift/track.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <ranges>
#include <set>
#include <utility>

#include "history/drift/ancestry.h"
#include "history/drift/baseline.h"
#include "history/drift/select.h"

namespace attnfuzz {
namespace {

using Entries = std::vector<Entry>;

// Each kernel has two histories with a mark each, so that neither hides the other: its `bench` runs, and the rest.
using SeriesKey = std::pair<std::string, bool>;

bool IsBench(const Entry& entry) { return entry.has_timings || entry.command == "bench"; }

SeriesKey KeyOf(const Entry& entry) { return {entry.info.kernel, IsBench(entry)}; }

std::map<SeriesKey, Entries> BySeries(const Entries& entries) {
  std::map<SeriesKey, Entries> series;
  for (const Entry& entry : entries) series[KeyOf(entry)].push_back(entry);
  return series;
}

std::string CommandFor(const Entry& entry) {
  if (entry.command == "judge") return "attnfuzz judge";
  return fmt::format("attnfuzz {} -k {}", IsBench(entry) ? "bench" : "replay", entry.info.kernel);
}

// How many of a series' latest runs may be passed over for want of a partner.
constexpr int kMostPassedOver = 8;

class Tracker {
 public:
  Tracker(const Database& database, const DriftRequest& request)
      : database_(database), request_(request), reader_(database), all_(LoadEntries(database)) {
    Entries chosen = OfKernels(all_, request.kernels);
    std::erase_if(chosen, [](const Entry& entry) { return !IsTracked(entry); });
    series_ = BySeries(chosen);
    if (request.baseline.empty()) return;
    std::error_code error;
    if (std::filesystem::exists(request.baseline, error)) {
      baseline_ = ReadBaseline(request.baseline);
    } else if (!request.accept) {
      throw InputError(
          fmt::format("there is no baseline {0}; `attnfuzz drift --accept --baseline {0}` makes it", request.baseline));
    }
  }

  Drift Run() {
    request_.new_name.empty() && request_.old_name.empty() ? CompareLatest() : CompareGiven();
    if (request_.accept && !newest_.empty()) {
      Accept();
    } else if (drift_.steps.empty()) {
      if (drift_.notes.empty())
        drift_.notes.emplace_back("no finished run has pinned cases; run `attnfuzz replay -k KERNEL`");
      throw InputError(fmt::format("nothing to compare: {}", fmt::join(drift_.notes, "\n")));
    }
    return std::move(drift_);
  }

 private:
  const Snapshot& Read(const Entry& entry) {
    const auto known = snapshots_.find(entry.id);
    return known != snapshots_.end() ? known->second : snapshots_.emplace(entry.id, reader_.Read(entry)).first->second;
  }

  // The share of the cases of `entry` that `other` has too.
  double Shared(const Entry& entry, const Entry& other) {
    const auto& samples = Read(entry).samples;
    std::set<uint64_t> shared;
    Statement row = database_.Query(
        "SELECT case_id FROM _pinned WHERE entry = ?1 UNION ALL SELECT case_id FROM _timing WHERE entry = ?1",
        other.id);
    while (row.Next()) {
      if (samples.contains(row.Int(0))) shared.insert(row.Int(0));
    }
    return static_cast<double>(shared.size()) / static_cast<double>(std::max<size_t>(samples.size(), 1));
  }

  // The first candidate that is like `entry` and has most of its cases, or else the nearest to that.
  template <typename Range>
  const Entry* Partner(const Entry& entry, Range&& candidates) {
    const Entry* best = nullptr;
    int best_fit = 0;
    for (const Entry& other : candidates) {
      const bool alike = IsBench(entry) ? TimesCompare(entry, other) : entry.info.device == other.info.device;
      if (other.id == entry.id || (!alike && best_fit >= 2)) continue;
      const double shared = Shared(entry, other);
      const int fit = shared == 0 ? 0 : 1 + (alike ? 2 : 0) + (shared >= 0.5 ? 1 : 0);
      if (fit > best_fit) best = &other, best_fit = fit;
      if (best_fit == 4) break;
    }
    return best;
  }

  // Whether the last two runs of one commit gave different bits.
  bool IsUnsteady(const Entry& entry) {
    const auto series = series_.find(KeyOf(entry));
    if (series == series_.end()) return false;
    std::map<std::string, const Entry*> later;
    for (const Entry& run : series->second | std::views::reverse) {
      const Entry* twin = std::exchange(later[run.info.commit_id], &run);
      if (twin == nullptr || !SameCode(run, *twin)) continue;
      const auto& samples = Read(*twin).samples;
      return std::ranges::any_of(Read(run).samples, [&](const auto& item) {
        const auto other = samples.find(item.first);
        if (other == samples.end() || !item.second.outcome || !other->second.outcome) return false;
        const Outcome &a = *item.second.outcome, &b = *other->second.outcome;
        return a.verdict == Verdict::kPass && b.verdict == Verdict::kPass && a.output_hash != b.output_hash;
      });
    }
    return false;
  }

  // False if they have no case in common.
  bool AddStep(const std::string& since, const Snapshot& before, const Entry& after, bool accepted = false) {
    Comparison comparison = Compare(before, Read(after), {.unsteady = IsUnsteady(after)});
    if (comparison.paired == 0) return false;
    drift_.steps.push_back({since, before.entry, after, accepted, std::move(comparison)});
    return true;
  }

  void CompareLatest() {
    const Ancestry ancestry(OfKernels(all_, request_.kernels));
    for (auto& [key, series] : series_) {
      series = ancestry.Order(std::move(series));
      CompareSeries(series);
    }
    for (const Snapshot& mark : baseline_) {
      if (!request_.kernels.empty() || series_.contains(KeyOf(mark.entry))) continue;
      drift_.notes.push_back(fmt::format("{} is in the baseline but was not run; run `{}`", mark.entry.info.kernel,
                                         CommandFor(mark.entry)));
    }
  }

  void CompareSeries(const Entries& series) {
    // A stray run of other cases must not end the comparison of the usual ones.
    auto newest = series.rbegin();
    const Entry* previous = nullptr;
    for (auto run = newest; run != series.rend() && run - series.rbegin() <= kMostPassedOver && !previous; ++run) {
      previous = Partner(*run, std::ranges::subrange(run + 1, series.rend()));
      if (previous != nullptr) newest = run;
    }
    if (newest != series.rbegin()) {
      drift_.notes.push_back(fmt::format("{}: run {} has no case in common with an earlier one; run `{}`",
                                         newest->info.kernel, series.back().run, CommandFor(*newest)));
    }
    newest_.push_back(*newest);

    const size_t steps = drift_.steps.size();
    const Entry* mark = request_.baseline.empty() ? Mark(*newest) : nullptr;
    const bool accepted = mark != nullptr ? mark->id == newest->id : IsBaseline(*newest);
    if (previous != nullptr) AddStep("previous", Read(*previous), *newest, accepted);
    if (!request_.baseline.empty()) {
      CompareBaseline(*newest);
    } else if (!accepted) {
      const Entry* origin =
          mark != nullptr ? mark : Partner(*newest, std::ranges::subrange(series.begin(), newest.base()));
      if (origin != nullptr && (previous == nullptr || origin->id != previous->id)) {
        AddStep(mark != nullptr ? "accepted" : "earliest", Read(*origin), *newest);
      }
    }
    if (drift_.steps.size() > steps || request_.accept || !request_.baseline.empty()) return;
    drift_.notes.push_back(fmt::format("{} {}; run `{}` again, such as after the next commit", newest->info.kernel,
                                       series.size() == 1 ? "has a single run" : "has runs with no case in common",
                                       CommandFor(*newest)));
  }

  // The last accepted entry that `entry` can be compared with.
  const Entry* Mark(const Entry& entry) {
    Statement row = database_.Query("SELECT entry FROM _accepted WHERE kernel = ? ORDER BY time DESC, entry DESC",
                                    entry.info.kernel);
    while (row.Next()) {
      const auto mark = std::ranges::find(all_, row.Int(0), &Entry::id);
      if (mark != all_.end() && Replaces(entry, *mark) && Shared(entry, *mark) > 0) return &*mark;
    }
    return nullptr;
  }

  // Times have a mark for each kind of machine, and errors for each device.
  static bool Replaces(const Entry& entry, const Entry& mark) {
    return KeyOf(entry) == KeyOf(mark) &&
           (IsBench(entry) ? TimesCompare(entry, mark) : entry.info.device == mark.info.device);
  }

  bool IsBaseline(const Entry& entry) const {
    return std::ranges::any_of(
        baseline_, [&](const Snapshot& mark) { return Replaces(entry, mark.entry) && SameCode(entry, mark.entry); });
  }

  void CompareBaseline(const Entry& entry) {
    const auto mark = std::ranges::max_element(baseline_, {}, [&](const Snapshot& snapshot) {
      return std::pair(KeyOf(snapshot.entry) == KeyOf(entry), Replaces(entry, snapshot.entry));
    });
    const bool listed = mark != baseline_.end() && KeyOf(mark->entry) == KeyOf(entry);
    if ((listed && AddStep("baseline", *mark, entry)) || request_.accept) return;
    drift_.notes.push_back(
        fmt::format("{} has no case in common with run {} of {}; `attnfuzz drift --accept --baseline {}` adds it",
                    request_.baseline, entry.run, entry.info.kernel, request_.baseline));
  }

  void CompareGiven() {
    const Entries entries = OfKernels(all_, request_.kernels);
    const auto olds = BySeries(Named(entries, request_.old_name)), news = BySeries(Named(entries, request_.new_name));
    for (const auto& [key, runs] : news) {
      // Two lone kernels are compared whatever their names, as two builds of a plugin would be.
      const auto old = olds.size() == 1 && news.size() == 1 ? olds.begin() : olds.find(key);
      const Entry& after = runs.back();
      const Entry* before = old == olds.end() ? nullptr : Partner(after, old->second | std::views::reverse);
      if (before != nullptr) {
        AddStep("given", Read(*before), after);
        if (!request_.baseline.empty()) CompareBaseline(after);
        newest_.push_back(after);
      } else {
        const bool single = old != olds.end() && old->second.size() == 1 && old->second[0].id == after.id;
        drift_.notes.push_back(fmt::format("{} and {} {} for {}; run `{}` on both", request_.old_name,
                                           request_.new_name, single ? "name a single run" : "have no case in common",
                                           key.first, CommandFor(after)));
      }
    }
  }

  void Accept() {
    for (Step& step : drift_.steps) step.accepted = true;
    drift_.accepted = newest_;
    if (!request_.baseline.empty()) {
      for (const Entry& entry : newest_) {
        std::erase_if(baseline_, [&](const Snapshot& mark) { return Replaces(entry, mark.entry); });
        baseline_.push_back(Read(entry));
      }
      return WriteBaseline(request_.baseline, baseline_);
    }
    Transaction transaction(database_);
    for (const Entry& entry : newest_) {
      while (const Entry* mark = Mark(entry)) database_.Execute("DELETE FROM _accepted WHERE entry = ?", mark->id);
      database_.Execute("INSERT OR IGNORE INTO _accepted (kernel, entry) VALUES (?, ?)", entry.info.kernel, entry.id);
    }
    transaction.Commit();
  }

  const Database& database_;
  const DriftRequest& request_;
  SnapshotReader reader_;
  Entries all_, newest_;
  std::map<SeriesKey, Entries> series_;
  std::map<int64_t, Snapshot> snapshots_;
  std::vector<Snapshot> baseline_;
  Drift drift_;
};

}  // namespace

Drift TrackDrift(const Database& database, const DriftRequest& request) { return Tracker(database, request).Run(); }

}  // namespace attnfuzz
