#include "db/corpus.h"

#include <algorithm>

namespace attnfuzz {
namespace {

constexpr int64_t kLeastLines = 64, kMostLines = 20'000;  // Of one kernel.

}  // namespace

std::vector<std::string> LoadCorpus(const Database& database, const std::string& kernel) {
  return database.QueryTexts("SELECT line FROM _corpus WHERE kernel = ? ORDER BY id", kernel);
}

int64_t CorpusLimit(const Database& database, const std::string& kernel, int64_t bytes) {
  const int64_t lines = *database.QueryInt("SELECT count(*) FROM _corpus WHERE kernel = ?", kernel);
  return std::clamp(lines + bytes / kCorpusLineBytes, kLeastLines, kMostLines);
}

void TrimCorpus(const Database& database, const std::string& kernel, int64_t lines) {
  database.Execute(
      "DELETE FROM _corpus WHERE id IN (SELECT id FROM _corpus WHERE kernel = ? ORDER BY id DESC LIMIT -1 OFFSET ?)",
      kernel, lines);
}

void TrimCorpus(const Database& database) {
  const auto kernels = database.QueryTexts("SELECT kernel FROM _corpus GROUP BY 1 HAVING count(*) > ?", kMostLines);
  for (const std::string& kernel : kernels) TrimCorpus(database, kernel, kMostLines);
}

}  // namespace attnfuzz
