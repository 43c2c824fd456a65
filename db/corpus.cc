#include "db/corpus.h"

namespace attnfuzz {

std::vector<std::string> LoadCorpus(const Database& database, const std::string& kernel) {
  std::vector<std::string> lines;
  for (Statement row = database.Query("SELECT line FROM _corpus WHERE kernel = ? ORDER BY id", kernel); row.Next();) {
    lines.push_back(row.Text(0));
  }
  return lines;
}

void TrimCorpus(const Database& database) {
  constexpr int64_t kLinesPerKernel = 20'000;
  std::vector<std::string> kernels;
  for (Statement row = database.Query("SELECT kernel FROM _corpus GROUP BY 1 HAVING count(*) > ?", kLinesPerKernel);
       row.Next();) {
    kernels.push_back(row.Text(0));
  }
  for (const std::string& kernel : kernels) {
    database.Execute(
        "DELETE FROM _corpus WHERE id IN (SELECT id FROM _corpus WHERE kernel = ? ORDER BY id DESC LIMIT -1 OFFSET ?)",
        kernel, kLinesPerKernel);
  }
}

}  // namespace attnfuzz
