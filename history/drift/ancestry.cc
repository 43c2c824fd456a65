#include "history/drift/ancestry.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <ranges>
#include <set>

#include "base/paths.h"
#include "base/words.h"
#include "harness/git.h"

namespace attnfuzz {
namespace {

using Ranks = std::map<std::string, int64_t>;
using Key = std::vector<double>;

constexpr std::string_view kDirty = "-dirty";

bool IsHash(std::string_view id) { return id.size() >= 7 && id.find_first_not_of("0123456789abcdef") == id.npos; }

Ranks AskGit(const std::string& repo, const std::set<std::string>& hashes) {
  const auto list = [&](std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), {"rev-list", "--ignore-missing"});
    arguments.insert(arguments.end(), hashes.begin(), hashes.end());
    arguments.emplace_back("--");
    return Split(Git(repo, arguments).value_or(""), "\n");
  };
  const std::vector<std::string> present = list({"--no-walk", "--timestamp"});
  if (present.empty()) return {};

  // Long histories are slow to walk, so stop a year before the oldest commit, which leaves room for wrong clocks.
  int64_t oldest = std::numeric_limits<int64_t>::max();
  for (const std::string& line : present) oldest = std::min<int64_t>(oldest, std::atoll(line.c_str()));
  const int64_t since = std::max<int64_t>(oldest - int64_t{365} * 86400, 0);
  Ranks ranks;
  for (const std::string& hash : list({"--date-order", "--reverse", "--max-age=" + std::to_string(since)})) {
    ranks.emplace(hash, std::ssize(ranks));
  }
  return ranks;
}

std::optional<Key> GitKey(const Ranks& ranks, const std::string& commit_id) {
  const std::string hash = CleanCommit(commit_id);
  const auto found = ranks.lower_bound(hash);
  if (!IsHash(hash) || found == ranks.end() || !found->first.starts_with(hash)) return std::nullopt;
  return Key{static_cast<double>(found->second), hash == commit_id ? 0.0 : 1.0};
}

// 2.9.1 < 2.10.0.dev5 < 2.10.0a0 < 2.10.0rc1 < 2.10.0 = 2.10.0+cpu < 2.10.0.post1.
std::optional<Key> VersionKey(const std::string& commit_id) {
  std::string text = Lowercase(commit_id.substr(0, commit_id.find('+')));
  if (text.starts_with('v')) text.erase(0, 1);
  const size_t end = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::vector<std::string> numbers = Split(text.substr(0, end), ".");
  if (numbers.size() < 2) return std::nullopt;
  Key key;
  for (const std::string& number : numbers) key.push_back(ParseNumber(number).value_or(0));
  key.resize(std::max<size_t>(key.size(), 6));

  const std::string suffix = text.substr(std::min(text.find_first_not_of("-_", end), text.size()));
  const std::vector<std::string_view> stages = {"dev", "a", "b", "rc"};
  const auto stage = std::ranges::find_if(stages, [&](std::string_view name) { return suffix.starts_with(name); });
  key.push_back(static_cast<double>(stage - stages.begin()) + (stage == stages.end() && !suffix.empty() ? 1 : 0));
  const size_t digits = std::min(suffix.find_first_of("0123456789"), suffix.size());
  key.push_back(static_cast<double>(std::atoll(suffix.c_str() + digits)));
  return key;
}

// Sorts the entries that have a key among the places that they hold, and leaves the rest where they are.
template <typename KeyOf>
void SortKeyed(std::vector<Entry>& entries, const KeyOf& key_of) {
  std::vector<size_t> places;
  std::multimap<Key, Entry> sorted;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (const std::optional<Key> key = key_of(entries[i].info.commit_id)) {
      places.push_back(i);
      sorted.emplace(*key, std::move(entries[i]));
    }
  }
  auto place = places.begin();
  for (auto& [key, entry] : sorted) entries[*place++] = std::move(entry);
}

}  // namespace

Ancestry::Ancestry(const std::vector<Entry>& known) {
  std::set<std::string> hashes, asked;
  for (const Entry& entry : known) {
    if (const std::string id = CleanCommit(entry.info.commit_id); IsHash(id)) hashes.insert(id);
  }
  if (hashes.size() < 2) return;
  for (const Entry& entry : known | std::views::reverse) {
    const auto places = [&](const Ranks& ranks) { return GitKey(ranks, entry.info.commit_id).has_value(); };
    if (!hashes.contains(CleanCommit(entry.info.commit_id)) || std::ranges::any_of(ranks_, places)) continue;
    // A database from another machine names folders that are not here, but the working folder may be a clone.
    std::error_code error;
    const std::string repo = fs::is_directory(entry.info.repo, error) ? entry.info.repo : ".";
    if (asked.insert(repo).second) ranks_.push_back(AskGit(repo, hashes));
  }
}

std::vector<Entry> Ancestry::Order(std::vector<Entry> entries) const {
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.started, entry.id); });
  SortKeyed(entries, VersionKey);
  const auto best = std::ranges::max_element(ranks_, {}, [&](const Ranks& ranks) {
    return std::ranges::count_if(entries, [&](const Entry& e) { return GitKey(ranks, e.info.commit_id).has_value(); });
  });
  if (best != ranks_.end()) SortKeyed(entries, [&](const std::string& id) { return GitKey(*best, id); });
  return entries;
}

std::string CleanCommit(const std::string& commit_id) {
  return commit_id.ends_with(kDirty) ? commit_id.substr(0, commit_id.size() - kDirty.size()) : commit_id;
}

std::string ShortCommit(const std::string& commit_id) {
  const std::string hash = CleanCommit(commit_id);
  return hash.size() >= 40 && IsHash(hash) ? hash.substr(0, 10) + commit_id.substr(hash.size()) : commit_id;
}

bool IsSuiteRun(const Entry& entry) {
  const bool aside = entry.command == "repro" || entry.command == "minimize" || entry.command == "bisect";
  return !aside && (entry.command != "fuzz" || entry.has_pinned || !entry.suite.empty());
}

bool IsTracked(const Entry& entry) { return IsSuiteRun(entry) && entry.status == "finished" && entry.HasSamples(); }

}  // namespace attnfuzz
