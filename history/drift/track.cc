#include "history/drift/track.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/paths.h"
#include "history/drift/ancestry.h"
#include "history/drift/baseline.h"
#include "history/drift/select.h"
#include "history/drift/suites.h"

namespace attnfuzz {
namespace {

using Entries = std::vector<Entry>;

// Each kernel has two histories with a mark each, so that neither hides the other: its `bench` runs, and the rest.
using SeriesKey = std::pair<std::string, bool>;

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

Entries Reversed(Entries entries) {
  std::ranges::reverse(entries);
  return entries;
}

// The previous run should have nearly all the cases, and the earliest half of them, since suites grow.
constexpr double kNearlyAll = 0.9, kHalf = 0.5;
constexpr int64_t kOneMissingIn = 10;

class Tracker {
 public:
  Tracker(const Database& database, const DriftRequest& request)
      : database_(database), request_(request), reader_(database), suites_(database) {
    for (const Entry& entry : chosen_)
      if (IsSuiteRun(entry)) series_[KeyOf(entry)].push_back(entry);
    if (request.baseline.empty()) return;
    std::error_code error;
    if (fs::exists(request.baseline, error)) {
      baseline_ = ReadBaseline(request.baseline);
      for (Snapshot& mark : baseline_) NameKernel(mark.entry);
    } else if (!request.accept) {
      throw InputError("there is no baseline {0}; `attnfuzz drift --accept --baseline {0}` makes it", request.baseline);
    }
  }

  Drift Run() {
    const bool is_given = !request_.new_name.empty();
    const Entries olds = is_given ? AllNamed(chosen_, request_.old_name) : chosen_;
    const Entries news = is_given ? AllNamed(chosen_, request_.new_name) : chosen_;
    drift_.invariants = InvariantChanges(olds, news);
    const bool only_searches =
        std::ranges::none_of(olds, &Entry::HasSamples) && std::ranges::none_of(news, &Entry::HasSamples);
    if (!is_given) CompareLatest();
    if (is_given && (!only_searches || drift_.invariants.empty())) CompareGiven();
    if (request_.accept && !newest_.empty()) {
      Accept();
    } else if (drift_.steps.empty()) {
      const bool has_news = !drift_.invariants.empty() && drift_.gaps.empty() && !request_.accept;
      drift_.notes.insert(drift_.notes.begin(), drift_.gaps.begin(), drift_.gaps.end());
      if (drift_.notes.empty())
        drift_.notes.emplace_back("no run has pinned cases to compare; run `attnfuzz replay -k KERNEL`");
      if (!has_news) throw InputError("nothing to compare: {}", fmt::join(drift_.notes, "\n"));
    }
    return std::move(drift_);
  }

 private:
  // Gives a mark of the baseline the name that its kernel has in the database.
  void NameKernel(Entry& mark) const {
    const std::string folder = fs::absolute(request_.baseline).parent_path();
    const auto same = std::find_if(all_.rbegin(), all_.rend(),
                                   [&](const Entry& entry) { return entry.Place().HasName(mark.name, folder); });
    if (same != all_.rend()) mark.info.kernel = same->info.kernel;
  }

  // A baseline has only the ids of its cases. One that the database cannot describe stays in.
  Snapshot Narrowed(Snapshot snapshot) {
    std::erase_if(snapshot.samples, [&](const auto& item) {
      const auto c = request_.only.clauses().empty() ? nullptr : reader_.FindCase(item.first);
      return c && !request_.only.Contains(*c);
    });
    return snapshot;
  }

  const Snapshot& Read(const Entry& entry) {
    if (!snapshots_.contains(entry.id)) snapshots_.emplace(entry.id, Narrowed(reader_.Read(entry)));
    return snapshots_.at(entry.id);
  }

  Entries OfSuite(Entries runs, const Entry& entry) {
    std::erase_if(runs, [&](const Entry& run) { return !suites_.AreSame(run, entry); });
    return runs;
  }

  bool HasBeenUnsteady(const Entry& entry) {
    const auto series = series_.find(KeyOf(entry));
    if (series == series_.end()) return false;
    const auto [known, is_new] = unsteady_.try_emplace(series->first);
    if (is_new) known->second = IsUnsteady(series->second, std::bind_front(&Tracker::Read, this));
    return known->second;
  }

  // Compares what they share, and notes a gap if `after` lacks much of `before`.
  void AddStep(const std::string& since, const Snapshot& before, const Entry& after, bool accepted = false) {
    if (!MayPair(before.entry, after)) {
      if (since == "previous") return;
      return drift_.gaps.push_back(fmt::format("{}: run {} is on {}, which does not compare with {}", after.info.kernel,
                                               after.run, after.info.device, before.entry.info.device));
    }
    const int64_t missing = CountNotRun(before, Read(after)), cases = std::ssize(before.samples);
    if (!accepted && kOneMissingIn * missing > cases) {
      const bool finished = after.status == "finished";
      drift_.gaps.push_back(
          fmt::format("{}: run {}{} did not run {} of the {} cases of {}; run `{}`{}", after.info.kernel, after.run,
                      finished ? "" : fmt::format(" ({})", after.status), missing, cases,
                      before.entry.run.empty() ? request_.baseline : "run " + before.entry.run, CommandFor(after),
                      finished ? " on them, or narrow the comparison with --only" : " to its end"));
    }
    Comparison comparison = Compare(before, Read(after), {.unsteady = HasBeenUnsteady(after)});
    if (comparison.paired > 0) drift_.steps.push_back({since, before.entry, after, accepted, std::move(comparison)});
  }

  void CompareLatest() {
    const Ancestry ancestry(chosen_);
    for (const auto& [key, series] : series_) CompareSeries(series, ancestry);
    for (const Snapshot& mark : baseline_) {
      if (!request_.kernels.empty() || series_.contains(KeyOf(mark.entry))) continue;
      // Times may be from another machine, and not meant for this one.
      (IsBench(mark.entry) ? drift_.notes : drift_.gaps)
          .push_back(fmt::format("{} is in the baseline but was not run; run `{}`, or name the kernels with -k",
                                 mark.entry.info.kernel, CommandFor(mark.entry)));
    }
  }

  // `series` is in the order in which it was run.
  void CompareSeries(const Entries& series, const Ancestry& ancestry) {
    const Entries current = suites_.Current(series);
    const size_t steps = drift_.steps.size(), gaps = drift_.gaps.size();
    const auto has_news = [&] { return drift_.steps.size() > steps || drift_.gaps.size() > gaps; };
    const Entry& latest = current.front();
    for (const Entry& run : current) {
      const Entries earlier(series.begin(), std::ranges::find(series, run.id, &Entry::id));
      CompareRun(run, OfSuite(earlier, run), ancestry);
    }
    newest_.insert(newest_.end(), current.begin(), current.end());
    if (!request_.baseline.empty()) return CompareBaseline(current);
    if (request_.accept) return;

    // The latest run is the first of its suite. That must not hide that the usual one has not run on this code.
    if (!has_news()) CompareRun(latest, Entries(series.begin(), series.end() - 1), ancestry);
    const auto usual = std::find_if(series.rbegin(), series.rend(), [&](const Entry& run) {
      return std::ranges::count(current, run.id, &Entry::id) == 0;
    });
    if (!has_news() && usual != series.rend()) AddStep("previous", Read(*usual), latest);

    const auto is_new = [&](const DriftStep& step) { return step.after.id == latest.id; };
    if (drift_.gaps.size() > gaps || std::ranges::any_of(drift_.steps, is_new)) return;
    std::string problem = fmt::format("has no earlier run of the cases of run {}", latest.run);
    if (std::ranges::count_if(series, [&](const Entry& run) { return MayPair(run, latest); }) == 1)
      problem = series.size() == 1 ? "has a single run" : "has a single run on " + latest.info.device;
    (latest.status == "finished" ? drift_.notes : drift_.gaps)
        .push_back(fmt::format("{} {}; run `{}` again, such as after the next commit", latest.info.kernel, problem,
                               CommandFor(latest)));
  }

  // With the run before it, and with the mark or else the oldest code.
  void CompareRun(const Entry& run, const Entries& earlier, const Ancestry& ancestry) {
    const Entry* mark = request_.baseline.empty() ? Mark(run, earlier) : nullptr;
    const bool accepted = mark != nullptr ? mark->id == run.id : IsBaseline(run);
    const Entries by_time = Reversed(earlier), by_code = ancestry.Order(earlier);
    const Entry* previous = suites_.Partner(run, by_time, kNearlyAll);
    if (previous == nullptr && suites_.Ids(run).empty() && !by_time.empty()) previous = &by_time.front();
    if (previous != nullptr) AddStep("previous", Read(*previous), run, accepted);
    if (!request_.baseline.empty() || accepted) return;
    const Entry* origin = mark != nullptr ? mark : suites_.Partner(run, by_code, kHalf);
    if (origin != nullptr && (previous == nullptr || origin->id != previous->id))
      AddStep(mark != nullptr ? "accepted" : "earliest", Read(*origin), run);
  }

  // The accepted entries that accepting `entry` would replace, the latest first.
  std::vector<const Entry*> Marks(const Entry& entry) {
    std::vector<const Entry*> marks;
    for (Statement row = database_.Query("SELECT entry FROM _accepted ORDER BY time DESC, entry DESC"); row.Next();) {
      const auto mark = std::ranges::find(all_, row.Int(0), &Entry::id);
      if (mark != all_.end() && Replaces(entry, *mark) && suites_.Shared(entry, *mark) > 0) marks.push_back(&*mark);
    }
    return marks;
  }

  const Entry* Mark(const Entry& entry, const Entries& earlier) {
    for (const Entry* mark : Marks(entry)) {
      if (suites_.AreSame(entry, *mark) || std::ranges::count(earlier, mark->id, &Entry::id) > 0) return mark;
    }
    return nullptr;
  }

  // Times have a mark for each kind of machine, and errors for each device.
  static bool Replaces(const Entry& entry, const Entry& mark) {
    return KeyOf(entry) == KeyOf(mark) && AreAlike(entry, mark);
  }

  bool IsBaseline(const Entry& entry) const {
    return std::ranges::any_of(
        baseline_, [&](const Snapshot& mark) { return Replaces(entry, mark.entry) && SameCode(entry, mark.entry); });
  }

  // Each mark of the kernel goes with the run that has the most of its cases. `runs` are of one series.
  void CompareBaseline(const Entries& runs) {
    const auto is_alike = [&](const Snapshot& mark) {
      return std::ranges::any_of(runs, [&](const Entry& run) { return Replaces(run, mark.entry); });
    };
    const bool any_alike = std::ranges::any_of(baseline_, is_alike);
    bool listed = false;
    for (const Snapshot& mark : baseline_) {
      if (KeyOf(mark.entry) != KeyOf(runs.front()) || (any_alike ? !is_alike(mark) : listed)) continue;
      listed = true;
      const auto fit = [&](const Entry& run) {
        return std::pair(Replaces(run, mark.entry), std::ranges::count_if(suites_.Ids(run), [&](uint64_t id) {
                           return mark.samples.contains(id);
                         }));
      };
      AddStep("baseline", Narrowed(mark), std::ranges::max(runs, {}, fit));
    }
    if (listed || request_.accept) return;
    drift_.notes.push_back(
        fmt::format("{} has no case in common with run {} of {}; `attnfuzz drift --accept --baseline {}` adds it",
                    request_.baseline, runs.front().run, runs.front().info.kernel, request_.baseline));
  }

  void CompareGiven() {
    const auto olds = BySeries(Named(chosen_, request_.old_name)), news = BySeries(Named(chosen_, request_.new_name));
    // Two lone kernels are compared whatever their names, as two builds of a plugin would be.
    const bool lone = olds.size() == 1 && news.size() == 1;
    for (const auto& [key, runs] : news) {
      const auto old = lone ? olds.begin() : olds.find(key);
      CompareGiven(old == olds.end() ? Entries() : Reversed(old->second), suites_.Current(runs));
    }
    for (const auto& [key, runs] : olds) {
      if (lone || news.contains(key) || IsBench(runs.back())) continue;
      drift_.gaps.push_back(
          fmt::format("{} has a run of {}, but {} has none; run `{}` there, or name the kernels with -k",
                      request_.old_name, key.first, request_.new_name, CommandFor(runs.back())));
    }
  }

  // Both are of one series, the latest first.
  void CompareGiven(const Entries& olds, const Entries& news) {
    Entries compared;
    const auto compare = [&](const Entry& run, const Entries& candidates) {
      const Entry* before = suites_.Partner(run, candidates, kNearlyAll);
      if (before != nullptr) {
        AddStep("given", Read(*before), run);
        compared.push_back(run);
      }
    };
    for (const Entry& run : news) compare(run, OfSuite(olds, run));
    const Entry& latest = news.front();
    if (compared.empty()) compare(latest, olds);
    if (!compared.empty()) {
      if (!request_.baseline.empty()) CompareBaseline(compared);
      return void(newest_.insert(newest_.end(), compared.begin(), compared.end()));
    }
    if (!olds.empty() && !MayPair(olds.front(), latest)) return AddStep("given", Read(olds.front()), latest);
    const bool single = olds.size() == 1 && olds[0].id == latest.id;
    (single || olds.empty() ? drift_.notes : drift_.gaps)
        .push_back(fmt::format("{} and {} {} for {}; run `{}` on both", request_.old_name, request_.new_name,
                               single ? "name a single run" : "have no case in common", latest.info.kernel,
                               CommandFor(latest)));
  }

  void Accept() {
    const auto is_cut_short = [](const Entry& entry) { return entry.status != "finished"; };
    if (const auto cut = std::ranges::find_if(newest_, is_cut_short); cut != newest_.end()) {
      throw InputError("run {} of {} is {}, so it cannot be the mark; run `{}` to its end", cut->run, cut->info.kernel,
                       cut->status, CommandFor(*cut));
    }
    std::erase_if(newest_, [](const Entry& entry) { return !IsTracked(entry); });
    if (newest_.empty()) throw InputError("nothing to accept: the latest runs skipped every case");
    for (DriftStep& step : drift_.steps) step.accepted = true;
    drift_.accepted = newest_;
    drift_.gaps.clear();
    if (!request_.baseline.empty()) {
      for (const Entry& entry : newest_) {
        std::erase_if(baseline_, [&](const Snapshot& mark) {
          const auto is_marked = [&](uint64_t id) { return mark.samples.contains(id); };
          return Replaces(entry, mark.entry) && std::ranges::any_of(suites_.Ids(entry), is_marked);
        });
      }
      for (const Entry& entry : newest_) baseline_.emplace_back(Read(entry)).entry.name = entry.Place().PortableName();
      return WriteBaseline(request_.baseline, baseline_);
    }
    Transaction transaction(database_);
    for (const Entry& entry : newest_) {
      for (const Entry* mark : Marks(entry)) database_.Execute("DELETE FROM _accepted WHERE entry = ?", mark->id);
    }
    for (const Entry& entry : newest_)
      database_.Execute("INSERT OR IGNORE INTO _accepted (kernel, entry) VALUES (?, ?)", entry.name, entry.id);
    transaction.Commit();
  }

  const Database& database_;
  const DriftRequest& request_;
  SnapshotReader reader_;
  SuiteIndex suites_;
  const Entries all_ = LoadEntries(database_), chosen_ = OfKernels(all_, request_.kernels);
  Entries newest_;
  std::map<SeriesKey, Entries> series_;
  std::map<SeriesKey, bool> unsteady_;
  std::map<int64_t, Snapshot> snapshots_;
  std::vector<Snapshot> baseline_;
  Drift drift_;
};

}  // namespace

Drift TrackDrift(const Database& database, const DriftRequest& request) { return Tracker(database, request).Run(); }

}  // namespace attnfuzz
