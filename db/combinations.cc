#include "db/combinations.h"

#include <algorithm>
#include <functional>

namespace attnfuzz {
namespace {

constexpr int kKeptKeys = 32;  // Of one kernel. The shares of older ones stay in `totals.covered`.

bool HasTable(const Connection& database) {
  return database.QueryInt("SELECT 1 FROM sqlite_master WHERE name = '_combinations'").has_value();
}

}  // namespace

std::vector<std::string> KernelsWithCombinations(const Connection& database) {
  if (!HasTable(database)) return {};
  return database.QueryTexts("SELECT DISTINCT kernel FROM _combinations");
}

std::map<std::string, std::string> LoadCombinations(const Connection& database, const std::string& kernel) {
  std::map<std::string, std::string> combinations;
  if (!HasTable(database)) return combinations;
  for (Statement row = database.Query("SELECT key, bits FROM _combinations WHERE kernel = ?", kernel); row.Next();)
    combinations[row.Text(0)] = row.Text(1);
  return combinations;
}

bool AddCombinations(const Connection& database, const std::string& kernel, const std::string& key, std::string bits) {
  database.Execute(
      "CREATE TABLE IF NOT EXISTS _combinations (kernel TEXT NOT NULL, key TEXT NOT NULL, bits BLOB NOT NULL, "
      "UNIQUE (kernel, key))");
  for (const std::string& stored :
       database.QueryTexts("SELECT bits FROM _combinations WHERE kernel = ? AND key = ?", kernel, key)) {
    bits.resize(std::max(bits.size(), stored.size()));
    std::ranges::transform(stored, bits, bits.begin(), std::bit_or<char>());
    if (bits == stored) return false;
  }
  database.Execute("REPLACE INTO _combinations VALUES (?, ?, ?)", kernel, key, Blob{bits});
  database.Execute(
      "DELETE FROM _combinations WHERE rowid IN "
      "(SELECT rowid FROM _combinations WHERE kernel = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
      kernel, kKeptKeys);
  return true;
}

}  // namespace attnfuzz
