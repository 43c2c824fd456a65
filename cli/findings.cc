#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cases/case_text.h"
#include "cli/command.h"
#include "cli/finding_text.h"
#include "cli/text.h"
#include "db/lookup.h"
#include "db/recordings.h"

namespace attnfuzz {
namespace {

struct Arguments {
  std::string id;
  bool all = false;
};

void Explain(const Database& database, const std::string& id, const Context& context) {
  const std::optional<Finding> finding = FindFinding(database, id);
  if (!finding)
    throw InputError(fmt::format("{} has no finding {}; `attnfuzz findings --all` lists them", context.db, id));
  if (context.json) return PrintJson(FindingJson(*finding));
  const std::optional<std::string> problem = FetchRecordings(database, finding->c);
  fmt::print("{}  line    {}\n", FindingText(*finding, context.db), Printable(CaseLine(finding->c)));
  if (problem) fmt::print("  note    {}\n", Printable(*problem));
}

void List(const Database& database, bool all, const Context& context) {
  std::vector<Finding> findings = LoadFindings(database);
  const auto fixed =
      static_cast<int64_t>(std::erase_if(findings, [&](const Finding& finding) { return finding.fixed && !all; }));
  nlohmann::json objects = nlohmann::json::array();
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
  command.Examples({"attnfuzz findings", "attnfuzz findings 3f9a1c"});
  return [&](const Context& context) {
    const Database database(context.db, Database::kExisting);
    arguments.id.empty() ? List(database, arguments.all, context) : Explain(database, arguments.id, context);
    return kExitClean;
  };
}

}  // namespace attnfuzz
