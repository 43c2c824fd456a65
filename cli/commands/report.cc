#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "base/json_text.h"
#include "cases/recipe/case_text.h"
#include "cli/command.h"
#include "cli/output/finding_text.h"
#include "cli/output/text.h"
#include "history/report/data.h"
#include "history/report/page.h"

namespace attnfuzz {
namespace {

struct Arguments {
  std::string output = "report.html";
  std::vector<std::string> kernels;
};

// The lines that the terminal shows under a finding's title, each as its label and its text.
json Explanation(const Finding& finding, const std::string& database) {
  std::istringstream lines(FindingText(finding, database));
  std::string label, text;
  std::getline(lines, text);
  json pairs = json::array();
  while (lines >> label >> std::ws && std::getline(lines, text)) pairs.push_back(json::array({label, text}));
  return pairs;
}

json Findings(const Database& database, const json& kernels) {
  json findings = json::array();
  std::set<std::string> names;  // As JSON, which is how a finding stores a name that is not valid UTF-8.
  for (const json& kernel : kernels) {
    for (const json& entry : kernel.at("entries")) names.insert(DumpJson(entry.at("name")));
  }
  for (const Finding& finding : LoadFindings(database)) {
    if (!names.contains(DumpJson(finding.kernel))) continue;
    json object = FindingJson(finding);
    object["title"] = KindText(finding);
    object["explanation"] = Explanation(finding, database.path());
    object["line"] = CaseLine(finding.c);
    object["error_map"] = finding.error_map;
    findings.push_back(std::move(object));
  }
  return findings;
}

ExitCode Report(const Arguments& arguments, const Context& context) {
  CheckPagePath(arguments.output, context.db);
  const Database database(context.db, Database::kExisting);
  database.ExecuteScript("BEGIN");  // One view of the file, though a run may be writing to it.
  json data = ReportData(database, arguments.kernels);
  data["findings"] = Findings(database, data.at("kernels"));
  WritePage(arguments.output, DumpJson(data));

  int64_t changes = 0, open = 0;
  json names = json::array();
  for (const json& kernel : data.at("kernels")) {
    names.push_back(kernel.at("name"));
    for (const json& step : kernel.at("steps")) changes += std::ssize(step.at("changes"));
  }
  for (const json& finding : data.at("findings")) open += finding.at("status") == "open" ? 1 : 0;
  if (context.json) {
    PrintJson({{"file", arguments.output},
               {"kernels", names},
               {"runs", data.at("runs")},
               {"results", data.at("results")},
               {"changes", changes},
               {"open_findings", open}});
  } else {
    fmt::print("Wrote {}: {}, {}, {}, {}\n", Printable(arguments.output), Counted(std::ssize(names), "kernel"),
               Counted(data.at("runs"), "run"), Counted(changes, "change"), Counted(open, "open finding"));
  }
  return kExitClean;
}

}  // namespace

Action DefineReport(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Option("-o,--output", arguments.output, "FILE", "The page to write. Default: report.html");
  command.Repeated("-k,--kernel", arguments.kernels, "K", "Show only this kernel, or those that fit this glob");
  command.Examples({"attnfuzz report -o report.html", "attnfuzz report -o torch.html -k 'torch.*'"});
  return [&](const Context& context) { return Report(arguments, context); };
}

}  // namespace attnfuzz
