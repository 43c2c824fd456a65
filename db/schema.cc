#include "db/schema.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <boost/algorithm/string/replace.hpp>

#include "base/words.h"

namespace attnfuzz {
namespace {

constexpr char kTables[] =
#include "db/schema.inc"
    ;
constexpr char kResultViews[] =
#include "db/results.inc"
    ;

std::vector<std::string> MissingFigures(const Connection& database) {
  std::vector<std::string> names = FigureNames();
  for (Statement column = database.Query("PRAGMA table_info(_fuzzed)"); column.Next();)
    std::erase(names, column.Text(1));
  return names;
}

std::string ResultViews() {
  std::vector<std::string> later = FigureNames();
  for (const char* name : {"ratio", "rms", "bias", "max_error", "lse_error"}) std::erase(later, name);
  return boost::replace_all_copy(std::string(kResultViews), "@later", Join(later, ", "));
}

}  // namespace

void UpgradeSchema(const Connection& database) {
  Transaction transaction(database);
  const int64_t version = *database.QueryInt("PRAGMA user_version");
  if (version >= kSchemaVersion) return;  // Another process was quicker.
  if (version == 0) {
    database.ExecuteScript(fmt::format("PRAGMA application_id = {}; {}", kApplicationId, kTables));
    for (int verdict = 0; verdict < kVerdictCount; ++verdict)
      database.Execute("INSERT INTO _verdict VALUES (?, ?)", verdict, Name(static_cast<Verdict>(verdict)));
  }
  if (database.QueryInt("SELECT 1 FROM runs WHERE status = 'running'")) {
    throw InputError(
        "{} must be upgraded, but a run of an older release is writing to it; let that end, or name "
        "another file with --db",
        database.path());
  }
  for (const std::string& name : MissingFigures(database))
    database.ExecuteScript(fmt::format("ALTER TABLE _fuzzed ADD {0} REAL; ALTER TABLE _pinned ADD {0} REAL", name));
  database.ExecuteScript(
      fmt::format("DROP VIEW IF EXISTS results; DROP VIEW IF EXISTS _result; {} PRAGMA user_version = {}",
                  ResultViews(), kSchemaVersion));
  transaction.Commit();
}

// A name in the temporary schema hides the same one in the file.
void ShowAsPresentSchema(const Connection& database) {
  const std::vector<std::string> missing = MissingFigures(database);
  if (missing.empty()) return;
  for (const char* table : {"_fuzzed", "_pinned"}) {
    database.ExecuteScript(fmt::format("CREATE TEMP VIEW {0} AS SELECT *, NULL AS {1} FROM main.{0}", table,
                                       fmt::join(missing, ", NULL AS ")));
  }
  database.ExecuteScript(boost::replace_all_copy(ResultViews(), "CREATE VIEW", "CREATE TEMP VIEW"));
}

const std::string& OutcomeColumns() {
  static const std::string kColumns =
      fmt::format("verdict, output_hash, ns, sampled, {}", fmt::join(FigureNames(), ", "));
  return kColumns;
}

Statement& BindOutcome(Statement& statement, const Outcome& outcome) {
  statement.And(static_cast<int>(outcome.verdict), outcome.output_hash,
                outcome.ns < 0 ? std::nullopt : std::optional(outcome.ns), int{outcome.sampled});
  for (const double figure : std::bit_cast<FigureList>(outcome.figures)) statement.And(figure);
  return statement;
}

Outcome ReadOutcome(const Statement& row, int first) {
  FigureList figures;
  for (int n = 0; n < std::ssize(figures); ++n) figures[n] = row.Real(first + 4 + n);
  return {static_cast<Verdict>(row.Int(first)), std::bit_cast<Figures>(figures),
          static_cast<uint64_t>(row.Int(first + 1)), row.IsNull(first + 2) ? -1 : row.Int(first + 2),
          row.Int(first + 3) != 0};
}

}  // namespace attnfuzz
