#include "cli/flags/case_source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/paths.h"
#include "base/words.h"
#include "cases/recipe/case_text.h"
#include "cases/recipe/fields.h"
#include "cli/output/text.h"
#include "db/lookup.h"
#include "db/recordings.h"
#include "harness/suites.h"
#include "recordings/reader.h"
#include "recordings/shelf.h"

namespace attnfuzz {
namespace {

NamedCases FromText(const std::string& text, const std::string& source) {
  NamedCases named{ParseCases(text, source)};
  if (named.cases.empty()) throw InputError("{} holds no case", source);
  return named;
}

NamedCases FromDatabase(const std::string& id, const std::string& path) {
  const Database database(path, Database::kExisting);
  if (const auto finding = FindFinding(database, id))
    return {{finding->c}, finding, finding->kernel, finding->settings};
  if (const auto stored = FindCase(database, id)) return {{stored->c}, std::nullopt, stored->kernel, stored->settings};
  throw InputError("{} has no finding or case with the id {}; `attnfuzz findings` lists the findings", path, id);
}

NamedCases FromRecordings(const std::string& path) {
  NamedCases named;
  const FoundRecordings found = FindRecordings(path);
  for (const fs::path& file : found.recordings) named.cases.push_back(ShelveFile(file));
  for (const fs::path& file : found.left_out)
    fmt::print(stderr, "left out {}, which is no recording\n", Printable(file.string()));
  return named;
}

NamedCases FromCases(const std::string& argument, const std::string& database) {
  std::error_code missing;
  const bool is_file = fs::exists(argument, missing) && !fs::is_directory(argument, missing);
  if (is_file) return FromText(ReadTextFile(argument), argument);
  if (Trim(argument).starts_with('{')) return {{ParseCase(argument)}};
  if (Trim(argument).starts_with('[')) return FromText(argument, "the argument");
  const std::vector<std::string> suites = Suites();
  if (std::ranges::count(suites, Lowercase(argument)) > 0) return {ReadSuite(Lowercase(argument))};
  if (LooksLikeId(argument)) return FromDatabase(argument, database);
  throw InputError("'{}' is not a case in JSON, a file, a folder, an id or a suite ({}){}", argument,
                   fmt::join(suites, ", "), Suggestion(argument, suites));
}

void RequireRecordings(const Case& c, const std::string& database) {
  for (const uint64_t hash : RecordingsOf(c)) {
    std::optional<std::string> problem = ShelfProblem(hash);
    if (problem && Database::Exists(database)) problem = FetchRecordings(Database(database, Database::kExisting), c);
    if (problem) throw InputError(*problem);
  }
}

}  // namespace

NamedCases FindCases(const std::string& argument, const std::string& database) {
  std::error_code missing;
  const bool is_suite = std::ranges::count(Suites(), Lowercase(argument)) > 0;
  if (IsRecordingFile(argument) || (fs::is_directory(argument, missing) && !is_suite)) return FromRecordings(argument);
  NamedCases named = FromCases(argument, database);
  for (const Case& c : named.cases) RequireRecordings(c, database);
  return named;
}

namespace {

std::vector<Case> InEach(std::vector<Case> cases, std::string name, const std::vector<std::string>& words) {
  if (words.empty()) return cases;
  const Field& field = GetField(name);
  std::ranges::replace(name, '_', '-');
  std::vector<Case> converted;
  std::set<uint64_t> seen;
  for (const std::string& word : Split(Join(words, ","), ", ")) {
    for (Case c : cases) {
      const auto convert = [&](Case& call) {
        field.set(call, field.Parse(word));
        CheckBlocks(call);
      };
      convert(c);
      std::ranges::for_each(c.before, convert);
      Normalize(c);
      if (seen.insert(CaseId(c)).second) converted.push_back(std::move(c));
    }
  }
  if (converted.empty()) throw InputError("--{} names no type; it takes {}", name, Join(field.words, ", "));
  return converted;
}

}  // namespace

void CaseSources::Define(Command& command) {
  command.Positionals(
      "SUITE|FILE|DIR", sources, Command::kOptional,
      "sdpa, decode, cache, sparse, paged, models, models-gpu, serving, quantized, training, huge, bench, "
      "drift (the default), a file of cases, or recordings");
  DefineTypes(command);
}

void CaseSources::DefineTypes(Command& command) {
  command.Repeated("--dtype", dtypes, "A,B", "Take each case in each of these types, and not in its own");
  command.Repeated("--kv-dtype", kv_dtypes, "A,B", "Likewise with K and V in each of these encodings, such as e4m3");
}

std::vector<Case> CaseSources::Resolve(const std::string& database) const {
  std::vector<Case> cases = sources.empty() ? ReadSuite("drift") : std::vector<Case>();
  for (const std::string& source : sources)
    std::ranges::move(FindCases(source, database).cases, std::back_inserter(cases));
  return InEachType(std::move(cases));
}

std::vector<Case> CaseSources::InEachType(std::vector<Case> cases) const {
  return InEach(InEach(std::move(cases), "dtype", dtypes), "kv_dtype", kv_dtypes);
}

}  // namespace attnfuzz
