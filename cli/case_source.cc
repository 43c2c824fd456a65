#include "cli/case_source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "cases/case_text.h"
#include "cases/words.h"
#include "db/lookup.h"
#include "harness/catalog.h"

namespace attnfuzz {
namespace {

namespace fs = std::filesystem;

NamedCases FromText(const std::string& text, const std::string& source) {
  NamedCases named{ParseCases(text, source)};
  if (named.cases.empty()) throw InputError(fmt::format("{} holds no case", source));
  return named;
}

NamedCases FromDatabase(const std::string& id, const std::string& path) {
  const Database database(path, Database::kExisting);
  if (const auto finding = FindFinding(database, id))
    return {{finding->c}, finding, finding->kernel, finding->settings};
  if (const auto stored = FindCase(database, id)) return {{stored->c}, std::nullopt, stored->kernel, stored->settings};
  throw InputError(
      fmt::format("{} has no finding or case with the id {}; `attnfuzz findings` lists the findings", path, id));
}

std::vector<std::string> Suites() {
  std::vector<std::string> names;
  for (const auto& file : fs::directory_iterator(ResourceFolder() / "corpus")) {
    if (file.path().extension() == ".jsonl") names.push_back(file.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace

std::vector<Case> ReadSuite(const std::string& name) {
  const fs::path file = ResourceFolder() / "corpus" / (name + ".jsonl");
  return FromText(ReadTextFile(file), file).cases;
}

NamedCases FindCases(const std::string& argument, const std::string& database) {
  std::error_code missing;
  const bool is_file = fs::exists(argument, missing) && !fs::is_directory(argument, missing);
  if (is_file) return FromText(ReadTextFile(argument), argument);
  if (Trim(argument).starts_with('{')) return {{ParseCase(argument)}};
  if (Trim(argument).starts_with('[')) return FromText(argument, "the argument");
  const std::vector<std::string> suites = Suites();
  if (std::ranges::count(suites, Lower(argument)) > 0) return {ReadSuite(Lower(argument))};
  if (LooksLikeId(argument)) return FromDatabase(argument, database);
  throw InputError(fmt::format("'{}' is not a case in JSON, a file, an id or a suite ({}){}", argument,
                               fmt::join(suites, ", "), Suggestion(argument, suites)));
}

}  // namespace attnfuzz
