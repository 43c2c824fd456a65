#include "db/lookup.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/words.h"
#include "cases/recipe/case_text.h"

namespace attnfuzz {
namespace {

void RequireOne(const std::string& prefix, const std::vector<std::string>& ids) {
  if (ids.size() > 1) throw InputError("the id {} is ambiguous: it fits {}", prefix, fmt::join(ids, " and "));
}

}  // namespace

bool LooksLikeId(std::string_view text) {
  return !text.empty() && text.size() <= 16 &&
         text.find_first_not_of("0123456789abcdefABCDEF") == std::string_view::npos;
}

std::optional<Finding> FindFinding(const Database& database, const std::string& prefix) {
  std::optional<Finding> found;
  std::vector<std::string> ids;
  for (const Finding& finding : LoadFindings(database))
    if (finding.id.starts_with(Lowercase(prefix))) ids.push_back((found = finding)->id);
  RequireOne(prefix, ids);
  return found;
}

std::optional<StoredCase> FindCase(const Database& database, const std::string& prefix) {
  if (!LooksLikeId(prefix)) return std::nullopt;
  for (const Finding& finding : LoadFindings(database))
    if (IdText(CaseId(finding.c)) == Lowercase(prefix)) return StoredCase{finding.c, finding.kernel, finding.settings};
  const uint64_t low = std::stoull(prefix + std::string(16 - prefix.size(), '0'), nullptr, 16);
  const uint64_t high = std::stoull(prefix + std::string(16 - prefix.size(), 'f'), nullptr, 16);
  Statement row = database.Query(R"(
      SELECT case_id, line, file, kernel, settings, max(entry) FROM _result JOIN _entry e ON e.id = entry
      WHERE case_id BETWEEN ? AND ? GROUP BY case_id LIMIT 2)",
                                 low, high);
  std::optional<StoredCase> found;
  std::vector<std::string> ids;
  while (row.Next()) {
    ids.push_back(IdText(row.Int(0)));
    RequireOne(prefix, ids);
    if (!row.IsNull(2)) throw InputError("{} is the recording {}; give that file instead", prefix, row.Text(2));
    found = {ParseCase(row.Text(1)), row.Text(3), row.Text(4)};
  }
  return found;
}

}  // namespace attnfuzz
