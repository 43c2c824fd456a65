// attnfuzz cases: what `replay` would run.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "cases/recipe/case_text.h"
#include "cli/flags/case_source.h"
#include "cli/flags/kernel_flags.h"
#include "recordings/shelf.h"

namespace attnfuzz {
namespace {

struct Arguments {
  CaseSources cases;
  KernelFlags narrowing;
};

ExitCode ListCases(const Arguments& arguments, const Context& context) {
  const Domain only = arguments.narrowing.Parsed().only;
  std::vector<Case> cases = arguments.cases.Resolve(context.db);
  const size_t skipped = std::erase_if(cases, [&](const Case& c) { return !only.Contains(c); });
  if (cases.empty()) throw InputError("all {} cases are outside --only", skipped);
  json objects = json::array();
  for (const Case& c : cases) {
    const std::string file = ShelvedPath(c.recording);
    objects.push_back({{"case_id", IdText(CaseId(c))},
                       {"case", CaseJson(c)},
                       {"description", Describe(c)},
                       {"file", file.empty() ? json() : json(file)}});
    if (!context.json) fmt::print("{}\n", CaseLine(c));
  }
  if (context.json) PrintJson({{"cases", objects}});
  if (skipped > 0) fmt::print(stderr, "attnfuzz: {} more are outside --only\n", skipped);
  return kExitClean;
}

}  // namespace

Action DefineCases(Command& command) {
  auto& arguments = command.Make<Arguments>();
  arguments.cases.Define(command);
  arguments.narrowing.DefineOnly(command, {"only", "no-corners"});
  command.Examples({"attnfuzz cases sdpa paged --only dtype=f16 > mine.jsonl"});
  return [&](const Context& context) { return ListCases(arguments, context); };
}

}  // namespace attnfuzz
