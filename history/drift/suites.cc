#include "history/drift/suites.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/json_text.h"
#include "cases/recipe/case_text.h"
#include "history/drift/compare.h"

namespace attnfuzz {

bool IsBench(const Entry& entry) { return entry.has_timings || entry.command == "bench"; }

bool AreAlike(const Entry& a, const Entry& b) {
  return IsBench(a) == IsBench(b) && (IsBench(a) ? TimesCompare(a, b) : a.info.device == b.info.device);
}

int64_t CountNotRun(const Snapshot& reference, const Snapshot& run) {
  const auto deferred = json::parse(run.entry.covered).value("deferred", std::set<std::string>());
  return std::ranges::count_if(reference.samples, [&](const auto& item) {
    const auto found = run.samples.find(item.first);
    if (found == run.samples.end()) return !deferred.contains(IdText(item.first));
    const Sample& sample = found->second;
    return !item.second.repetitions.empty() && sample.repetitions.empty() && sample.outcome &&
           sample.outcome->verdict == Verdict::kPass;
  });
}

const std::set<uint64_t>& SuiteIndex::Ids(const Entry& entry) {
  const auto [ids, is_new] = ids_.try_emplace(entry.id);
  if (!is_new) return ids->second;
  Statement row = database_.Query(
      "SELECT case_id FROM _pinned WHERE entry = ?1 UNION SELECT case_id FROM _timing WHERE entry = ?1", entry.id);
  while (row.Next()) ids->second.insert(row.Int(0));
  return ids->second;
}

double SuiteIndex::Shared(const Entry& entry, const Entry& other) {
  const std::set<uint64_t>&ours = Ids(entry), &theirs = Ids(other);
  const auto shared = std::ranges::count_if(ours, [&](uint64_t id) { return theirs.contains(id); });
  return static_cast<double>(shared) / static_cast<double>(std::max<size_t>(ours.size(), 1));
}

bool SuiteIndex::AreSame(const Entry& a, const Entry& b) {
  return (!a.suite.empty() && a.suite == b.suite) || (Shared(a, b) > 0.5 && Shared(b, a) > 0.5);
}

std::vector<Entry> SuiteIndex::Current(const std::vector<Entry>& runs) {
  constexpr size_t kMostSuites = 8;
  std::vector<Entry> current;
  for (const Entry& run : runs | std::views::reverse) {
    if (run.info.commit_id != runs.back().info.commit_id || current.size() == kMostSuites) break;
    if (std::ranges::none_of(current, [&](const Entry& later) { return AreAlike(run, later) && AreSame(run, later); }))
      current.push_back(run);
  }
  return current;
}

const Entry* SuiteIndex::Partner(const Entry& entry, const std::vector<Entry>& candidates, double enough) {
  constexpr int kBestFit = 6;
  const Entry* best = nullptr;
  int best_fit = 0;
  for (const Entry& other : candidates) {
    const double shared = other.id == entry.id || !MayPair(entry, other) ? 0 : Shared(entry, other);
    const int fit = shared == 0 ? 0 : 1 + 3 * AreAlike(entry, other) + (shared >= 0.5) + (shared >= enough);
    if (fit > best_fit) {
      best = &other;
      best_fit = fit;
    }
    if (best_fit == kBestFit) break;
  }
  return best;
}

}  // namespace attnfuzz
