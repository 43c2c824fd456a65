#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "cases/recipe/case_text.h"
#include "cli/command.h"
#include "cli/output/finding_text.h"
#include "cli/output/text.h"
#include "db/lookup.h"
#include "db/recordings.h"
#include "triage/known.h"

namespace attnfuzz {
namespace {

struct Arguments {
  std::string id;
  bool all = false, as_known = false;
};

Finding Named(const Database& database, const std::string& id) {
  if (const std::optional<Finding> finding = FindFinding(database, id)) return *finding;
  throw InputError("{} has no finding {}; `attnfuzz findings --all` lists them", database.path(), id);
}

void PrintKnown(const Database& database, const Arguments& arguments, const Context& context) {
  std::vector<std::string> lines;
  for (const Finding& finding :
       arguments.id.empty() ? LoadFindings(database) : std::vector{Named(database, arguments.id)}) {
    if (!finding.fixed || arguments.all || !arguments.id.empty()) lines.push_back(KnownLine(finding));
  }
  if (context.json) return PrintJson({{"lines", lines}});
  for (const std::string& line : lines) fmt::print("{}\n", line);
}

void Explain(const Database& database, const Finding& finding, const Context& context) {
  if (context.json) return PrintJson(FindingJson(finding));
  const std::optional<std::string> problem = FetchRecordings(database, finding.c);
  fmt::print("{}  line    {}\n", FindingText(finding, context.db), Printable(CaseLine(finding.c)));
  if (problem) fmt::print("  note    {}\n", Printable(*problem));
}

void List(const Database& database, bool all, const Context& context) {
  std::vector<Finding> findings = LoadFindings(database);
  const int64_t fixed = all ? 0 : static_cast<int64_t>(std::erase_if(findings, std::mem_fn(&Finding::fixed)));
  json objects = json::array();
  std::vector<std::vector<std::string>> rows = {{"id", "status", "kernel", "kind", "seen", "needs"}};
  for (const Finding& finding : findings) {
    objects.push_back(FindingJson(finding));
    rows.push_back({finding.id,
                    finding.fixed    ? "fixed"
                    : finding.corner ? "corner"
                                     : "open",
                    finding.kernel, KindText(finding), Grouped(finding.count), finding.needs});
  }
  if (context.json) return PrintJson({{"findings", objects}});
  findings.empty() ? fmt::print("no open findings\n") : PrintTable(rows);
  if (fixed > 0) fmt::print("{} fixed; --all lists them too\n", Grouped(fixed));
}

}  // namespace

Action DefineFindings(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Positional("ID", arguments.id, Command::kOptional, "The finding to explain; any unique prefix will do");
  command.Flag("--all", arguments.all, "List the fixed ones too");
  command.Flag("--as-known", arguments.as_known, "Print them as lines for the file of --known");
  command.Examples({"attnfuzz findings", "attnfuzz findings 3f9a1c", "attnfuzz findings --as-known > known.txt"});
  return [&](const Context& context) {
    const Database database(context.db, Database::kExisting);
    if (arguments.as_known) {
      PrintKnown(database, arguments, context);
    } else {
      arguments.id.empty() ? List(database, arguments.all, context)
                           : Explain(database, Named(database, arguments.id), context);
    }
    return kExitClean;
  };
}

}  // namespace attnfuzz
