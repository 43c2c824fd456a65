#include "cli/output/collect_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "cli/output/finding_text.h"
#include "cli/output/summary_text.h"
#include "cli/output/text.h"

namespace attnfuzz {
namespace {

std::string StateOf(const Collected::Task& task) {
  return task.cases == 0 ? "saved nothing" : task.status == "interrupted" ? "unfinished" : task.status;
}

std::vector<int64_t> TasksThat(const Collected& collected, std::string_view state) {
  std::vector<int64_t> numbers;
  for (int64_t number = 0; number < std::ssize(collected.tasks); ++number) {
    if (StateOf(collected.tasks[number]) == state) numbers.push_back(number);
  }
  return numbers;
}

// "tasks 0-3,7", as sbatch --array takes them.
std::string TaskList(const std::vector<int64_t>& numbers) {
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    ranges.push_back(first == last ? fmt::to_string(numbers[first])
                                   : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return fmt::format("task{} {}", numbers.size() == 1 ? "" : "s", fmt::join(ranges, ","));
}

std::vector<std::string> Problems(const Collected& collected) {
  std::vector<std::string> problems = collected.unreadable;
  for (const char* state : {"saved nothing", "failed", "unfinished"}) {
    if (const auto numbers = TasksThat(collected, state); !numbers.empty())
      problems.push_back(fmt::format("{} {}", TaskList(numbers), state));
  }
  for (const auto& [kernel, doubt] : collected.doubts) problems.push_back(doubt);
  if (collected.has_unjudged) problems.emplace_back("a GPU had too little free memory to judge some calls");
  return problems;
}

TaskProgress Sum(const Collected& collected) {
  TaskProgress sum;
  for (const TaskProgress& task : collected.tasks) {
    sum.cases += task.cases;
    sum.seconds += task.seconds;
  }
  return sum;
}

void PrintTasks(const Array& array, const Collected& collected) {
  for (const char* state : {"unfinished", "failed", "saved nothing"}) {
    const std::vector<int64_t> numbers = TasksThat(collected, state);
    if (numbers.empty()) continue;
    fmt::print("{}: {}\n", TaskList(numbers), state);
    const std::string& words = collected.tasks[numbers[0]].last_words;
    fmt::print("  {} {}\n", Printable(array.TaskLog(numbers[0]).string()),
               words.empty() ? "is empty or missing" : "ends: " + Printable(words));
  }
}

std::string CountsText(const Collected::KernelTotals& totals) {
  return fmt::format("{} passed, {} failed, {} undecided, {} refused", Grouped(totals.passed), Grouped(totals.failed),
                     Grouped(totals.undecided), Grouped(totals.refused));
}

void AddChecks(const Collected& collected, const Context& context) {
  Checks& checks = *context.checks;
  checks.headline =
      fmt::format("{} from {}", Counted(Sum(collected).cases, "case"), Counted(std::ssize(collected.tasks), "task"));
  for (int64_t n = 0; n < std::ssize(collected.findings); ++n)
    checks.items.push_back(FindingCheck(collected.findings[n], context.db, n < collected.failing));
  const std::span failing(collected.findings.data(), collected.failing);
  for (const Collected::KernelTotals& totals : collected.kernels) {
    if (std::ranges::count(failing, totals.kernel, &Finding::kernel) > 0) continue;
    if (collected.doubts.contains(totals.kernel)) continue;
    checks.items.push_back({totals.kernel, "fuzz", Check::kPassed, CountsText(totals)});
  }
  for (const std::string& problem : Problems(collected))
    checks.items.push_back({"attnfuzz", problem, Check::kError, problem});
}

void PrintText(const Array& array, const Collected& collected, const Context& context) {
  for (int64_t n = 0; n < std::ssize(collected.findings); ++n)
    fmt::print("{}\n", FindingText(collected.findings[n], context.db, n < collected.failing));
  for (const Collected::KernelTotals& totals : collected.kernels) {
    fmt::print("{} at {}: {}\n", Paint(Printable(totals.kernel), Colour::kBold), Printable(totals.commit_id),
               CountsText(totals));
  }
  for (const std::string& id : collected.fixed) fmt::print("finding {} no longer fails\n", id);
  PrintTasks(array, collected);
  if (!collected.sampling.limit.empty()) fmt::print("{}\n", SamplingText(collected.sampling));
  const TaskProgress sum = Sum(collected);
  const int64_t others = std::ssize(collected.findings) - collected.failing;
  fmt::print("\n{} of {} finished: {} in {} of task time, {}{}\nadded {} to {}\n",
             Grouped(std::ssize(TasksThat(collected, "finished"))), Counted(array.tasks, "task"),
             Counted(sum.cases, "case"), Duration(sum.seconds),
             collected.failing > 0 ? Paint(Counted(collected.failing, "finding"), Colour::kRed) : "no findings",
             others > 0 ? fmt::format(", {} known or in a corner", others) : "",
             Counted(collected.merged.results, "result"), Printable(context.db));
}

json CollectedJson(const Collected& collected) {
  json tasks = json::array(), kernels = json::array(), findings = json::array();
  for (const Collected::Task& task : collected.tasks) {
    tasks.push_back({{"task", tasks.size()},
                     {"state", StateOf(task)},
                     {"attempts", task.attempts},
                     {"cases", task.cases},
                     {"seconds", task.seconds},
                     {"log", task.last_words}});
  }
  for (const Collected::KernelTotals& totals : collected.kernels) {
    kernels.push_back({{"kernel", totals.kernel},
                       {"commit_id", totals.commit_id},
                       {"passed", totals.passed},
                       {"undecided", totals.undecided},
                       {"refused", totals.refused},
                       {"failed", totals.failed}});
  }
  for (const Finding& finding : collected.findings) findings.push_back(FindingJson(finding));
  return {{"cases", Sum(collected).cases},
          {"added", collected.merged.results},
          {"one_in", collected.sampling.one_in},
          {"failures_one_in", collected.sampling.failures_one_in},
          {"tasks", tasks},
          {"kernels", kernels},
          {"findings", findings},
          {"fixed", collected.fixed},
          {"problems", Problems(collected)}};
}

}  // namespace

ExitCode ConcludeArray(const Array& array, const Collected& collected, const Context& context) {
  if (context.checks != nullptr) AddChecks(collected, context);
  context.json ? PrintJson(CollectedJson(collected)) : PrintText(array, collected, context);
  std::fflush(stdout);
  const std::vector<std::string> problems = Problems(collected);
  for (const std::string& problem : problems) fmt::print(stderr, "attnfuzz: {}\n", Printable(problem));
  return collected.failing > 0 ? kExitFound : problems.empty() ? kExitClean : kExitBadInput;
}

}  // namespace attnfuzz
