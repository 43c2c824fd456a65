#include "history/drift/invariants.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "base/json_text.h"
#include "harness/settings.h"
#include "history/drift/compare.h"

namespace attnfuzz {
namespace {

constexpr double kMostChance = 1e-3;

std::optional<PairTallies> TalliesOf(const Entry& entry) {
  const json covered = entry.command == "fuzz" ? json::parse(entry.covered) : json();
  return covered.contains("invariants") ? std::optional(covered["invariants"].get<PairTallies>()) : std::nullopt;
}

bool DrawAlike(const Entry& a, const Entry& b) {
  SettingTexts first = Settings::ParseStored(a.info.settings), second = Settings::ParseStored(b.info.settings);
  const auto agree = [&](const char* name) { return first[name] == second[name]; };
  return a.info.kernel == b.info.kernel && a.info.device == b.info.device && a.info.threads == b.info.threads &&
         std::ranges::all_of(std::array{"only", "param", "backward", "no-backward"}, agree);
}

// One of other code if there is any, since a night on a cluster is many searches of the same.
const Entry* EarlierSearch(const std::vector<Entry>& olds, const Entry& after) {
  const Entry* latest = nullptr;
  for (const Entry& other : olds | std::views::reverse) {
    if (other.id == after.id || !DrawAlike(other, after) || !TalliesOf(other)) continue;
    if (!SameCode(other, after)) return &other;
    if (latest == nullptr) latest = &other;
  }
  return latest;
}

// Two searches draw other cases, so one may miss a rare difference. Had nothing changed, this is the chance that all
// the pairs that differ would lie in one of them.
bool IsNoAccident(const PairTally& held, const PairTally& broke) {
  const double share = static_cast<double>(broke.pairs) / static_cast<double>(broke.pairs + held.pairs);
  return held.differ == 0 && std::pow(share, broke.differ) < kMostChance;
}

}  // namespace

std::vector<InvariantChange> InvariantChanges(const std::vector<Entry>& olds, const std::vector<Entry>& news) {
  std::vector<InvariantChange> changes;
  std::set<std::pair<std::string, std::string>> seen;  // Kernels and their devices.
  for (const Entry& after : news | std::views::reverse) {
    const std::pair place(after.info.kernel, after.info.device);
    if (seen.contains(place)) continue;
    const std::optional<PairTallies> now = TalliesOf(after);
    if (!now) continue;
    seen.insert(place);
    const Entry* before = EarlierSearch(olds, after);
    if (before == nullptr) continue;
    const PairTallies then = TalliesOf(*before).value();
    for (const Invariant& invariant : kInvariants) {
      const PairTally &old_tally = then[invariant.id], &new_tally = (*now)[invariant.id];
      if (IsNoAccident(old_tally, new_tally) || IsNoAccident(new_tally, old_tally))
        changes.push_back({invariant.id, *before, after, old_tally, new_tally});
    }
  }
  return changes;
}

std::string InvariantChangeText(const InvariantChange& change) {
  return fmt::format("{} {} holding: {} of {} pairs differed, and now {} of {} do", kInvariants[change.invariant].name,
                     change.IsWorse() ? "stopped" : "started", change.old_tally.differ, change.old_tally.pairs,
                     change.new_tally.differ, change.new_tally.pairs);
}

}  // namespace attnfuzz
