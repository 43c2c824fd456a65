#include "cluster/collect.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/file.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/paths.h"
#include "base/words.h"
#include "campaign/inheritance.h"
#include "campaign/report.h"
#include "db/pacer.h"
#include "harness/process.h"
#include "triage/known.h"

namespace attnfuzz {
namespace {

std::string LastLine(const fs::path& log) {
  constexpr std::streamoff kTail = 400;
  std::ifstream file(log, std::ios::ate);
  if (!file) return "";
  file.seekg(std::max<std::streamoff>(0, file.tellg() - kTail));
  const std::vector<std::string> lines = Split(std::string(std::istreambuf_iterator<char>(file), {}), "\n");
  return lines.empty() ? "" : lines.back();
}

// Returns the numbers of the task's runs in `target`, in order.
std::vector<int64_t> MergeTask(const Array& array, int64_t task, const Database& target, Pacer& pacer,
                               Collected& collected) {
  std::vector<int64_t> runs;
  for (const std::string& part : array.Parts(task)) {
    pacer.Yield();
    Transaction transaction(target);
    Merged merged;
    try {
      merged = MergeFile(target, part, IsSimplerCase);
    } catch (const InputError& error) {
      if (std::string_view(error.what()).find(target.path() + ": ") != std::string_view::npos) throw;
      collected.unreadable.emplace_back(error.what());
      continue;
    }
    transaction.Commit();
    collected.merged += merged;
    for (const int64_t run : merged.runs) {
      if (std::ranges::count(runs, run) == 0) runs.push_back(run);
    }
  }
  return runs;
}

// `runs` is a JSON array of their numbers, here and below.
void SumKernels(const Database& database, const std::string& runs, Collected& collected) {
  Statement row = database.Query(R"(
      SELECT kernel, commit_id, sum(count * (verdict = 0)), sum(count * (verdict = 1)), sum(count * (verdict = 2)),
             sum(count * (verdict > 2))
      FROM _entry e JOIN _total ON entry = e.id WHERE run IN (SELECT value FROM json_each(?))
      GROUP BY 1, 2 ORDER BY min(e.id))",
                                 runs);
  while (row.Next())
    collected.kernels.push_back({row.Text(0), row.Text(1), row.Int(2), row.Int(3), row.Int(4), row.Int(5)});
}

// All but its findings.
KernelReport SumReport(const Database& database, const std::string& runs, const std::string& kernel) {
  KernelReport report{.entry = {.kernel = kernel}};
  const std::string ours = " WHERE run IN (SELECT value FROM json_each(?)) AND kernel = ?";
  for (Statement row =
           database.Query("SELECT verdict, count FROM _entry e JOIN _total ON entry = e.id" + ours, runs, kernel);
       row.Next();)
    report.totals.counts.at(row.Int(0)) += row.Int(1);
  for (const std::string& text :
       database.QueryTexts("SELECT coalesce(covered, '{}') FROM _entry" + ours, runs, kernel)) {
    const json covered = json::parse(text);
    report.rejected += covered.value("rejected", int64_t{0});
    if (covered.contains("invariants")) report.covered.invariants.Add(covered["invariants"].get<PairTallies>());
  }
  return report;
}

void SumCovered(const Database& database, const std::string& runs, Collected& collected) {
  const auto most = [&](const char* key) {
    return database.QueryInt(
        "SELECT max(json_extract(covered, ?)) FROM _entry WHERE run IN (SELECT value FROM json_each(?))", key, runs);
  };
  const auto one_in = most("$.one_in"), failures_one_in = most("$.failures_one_in");
  if (one_in || failures_one_in)
    collected.sampling = {one_in.value_or(1), failures_one_in.value_or(1), "each task's share of the space"};
  collected.has_unjudged = most("$.unjudged").has_value();
}

void SumFindings(const Array& array, const Database& database, const std::string& runs, Collected& collected) {
  for (const Settings& settings : array.plan.kernels) {
    const KnownFindings known = KnownFindings::Of(settings);
    KernelReport report = SumReport(database, runs, settings.kernel);
    for (Finding& finding : LoadPast(database, settings).findings) {
      Statement row = database.Query(R"(
          WITH ours AS (SELECT value FROM json_each(?2))
          SELECT (SELECT sum(count) FROM _sighting WHERE finding = ?1 AND run IN ours), fixed_in IN ours
          FROM _finding WHERE id = ?1)",
                                     finding.id, runs);
      if (!row.Next()) continue;
      if (row.IsNull(0)) {
        if (row.Int(1) != 0) collected.fixed.push_back(finding.id);
        continue;
      }
      finding.count = row.Int(0);
      finding.known = known.Reason(finding.id);
      report.findings.push_back(finding);
      const bool fails = FailsRun(finding, settings);
      collected.findings.insert(fails ? collected.findings.begin() + collected.failing++ : collected.findings.end(),
                                std::move(finding));
    }
    if (const auto doubt =
            report.Decided() ? report.Gap(settings.invariants) : "nothing was judged on " + settings.kernel)
      collected.doubts[settings.kernel] = *doubt;
  }
}

}  // namespace

Collected Collect(const Array& array, const std::string& database) {
  // One at a time, where the file system has locks. Two at once are right too, but slower.
  const FileDescriptor lock(open(array.PlanFile().c_str(), O_RDWR | O_CLOEXEC));
  flock(lock.get(), LOCK_EX);

  const Database target(database, Database::kCreate);
  Collected collected;
  std::vector<int64_t> all_runs;
  Pacer pacer;
  for (int64_t number = 0; number < array.tasks; ++number) {
    Collected::Task task;
    for (const int64_t run : MergeTask(array, number, target, pacer, collected)) {
      task.Add(target, run);
      all_runs.push_back(run);
    }
    if (task.status != "finished") task.last_words = LastLine(array.TaskLog(number));
    collected.tasks.push_back(std::move(task));
  }
  Transaction transaction(target);
  FinishMerge(target);
  transaction.Commit();

  const std::string runs = fmt::format("[{}]", fmt::join(all_runs, ","));
  SumKernels(target, runs, collected);
  SumFindings(array, target, runs, collected);
  SumCovered(target, runs, collected);
  return collected;
}

}  // namespace attnfuzz
