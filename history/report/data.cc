#include "history/report/data.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>

#include "base/paths.h"
#include "harness/provenance.h"
#include "history/drift/ancestry.h"
#include "history/drift/select.h"
#include "history/report/latest.h"
#include "history/report/timeline.h"

namespace attnfuzz {
namespace {

json EntryJson(const Database& database, const Entry& entry) {
  json verdicts = json::object();
  int64_t cases = 0;
  Statement row =
      database.Query("SELECT name, count FROM _total JOIN _verdict v ON v.id = verdict WHERE entry = ?", entry.id);
  while (row.Next()) {
    verdicts[row.Text(0)] = row.Int(1);
    cases += row.Int(1);
  }
  return {{"run", entry.run},
          {"name", entry.name},
          {"command", entry.command},
          {"refusals", json::parse(entry.covered).value("refusals", json::array())},
          {"started", fmt::format("{:%F %R}", fmt::gmtime(static_cast<std::time_t>(entry.started)))},
          {"commit_id", entry.info.commit_id},
          {"subject", entry.info.subject},
          {"cases", cases},
          {"verdicts", verdicts},
          {"skipped", database.QueryInt("SELECT skipped FROM _entry WHERE id = ?", entry.id).value_or(0)}};
}

// Of the latest search, or else of the largest run.
json CoveredJson(const std::vector<Entry>& entries, const json& listed) {
  const auto weight = [&](size_t n) {
    const int64_t cases = listed[n].at("cases");
    return entries[n].command == "fuzz" && cases > 0 ? std::numeric_limits<int64_t>::max() : cases;
  };
  size_t best = 0;
  for (size_t n = 1; n < entries.size(); ++n) best = weight(n) >= weight(best) ? n : best;
  json covered = json::parse(entries[best].covered);
  covered["entry"] = best;
  return covered;
}

}  // namespace

json ReportData(const Database& database, const std::vector<std::string>& patterns) {
  const std::vector<Entry> stored = LoadEntries(database);
  if (stored.empty())
    throw InputError("{} has no runs; run `attnfuzz fuzz` or `attnfuzz replay drift` first", database.path());
  const std::vector<Entry> all = OfKernels(stored, patterns);
  const Ancestry ancestry(all);
  std::map<std::string, std::vector<Entry>> by_kernel;
  std::set<std::string> runs;
  for (const Entry& entry : all) {
    by_kernel[entry.info.kernel].push_back(entry);
    runs.insert(entry.run);
  }

  SnapshotReader reader(database);
  std::vector<Latest> latest;
  json kernels = json::array();
  int64_t results = 0;
  for (const auto& [name, unordered] : by_kernel) {
    const std::vector<Entry> entries = ancestry.Order(unordered);
    json listed = json::array();
    for (const Entry& entry : entries) {
      listed.push_back(EntryJson(database, entry));
      results += listed.back().at("cases").get<int64_t>();
    }
    latest.push_back(ReadLatest(database, entries));
    json kernel = TimelineJson(reader, entries);
    kernel["name"] = name;
    kernel["covered"] = CoveredJson(entries, listed);
    kernel["lengths"] = LengthsJson(latest.back());
    kernel["entries"] = std::move(listed);
    kernels.push_back(std::move(kernel));
  }
  return {{"database", fs::path(database.path()).filename().string()},
          {"version", ProgramVersion()},
          {"runs", runs.size()},
          {"results", results},
          {"side_by_side", SideBySideJson(latest)},
          {"kernels", std::move(kernels)}};
}

}  // namespace attnfuzz
