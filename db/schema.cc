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

constexpr char kGradientRows[] = R"(
  SELECT run, sequence, kernel, commit_id, case_id, '{output}' AS output, dtype, batch, q_heads, kv_heads, q_len, kv_len,
         head_dim, causal, form, verdict, {output}_ratio AS ratio, {output}_rms AS rms, {output}_bias AS bias,
         {output}_error AS max_error, source, case_line
  FROM _shown WHERE {output}_ratio IS NOT NULL)";

// In a FigureList.
constexpr size_t kFirstOfGradients = kDq * sizeof(OutputFigures) / sizeof(double);
constexpr size_t kPastGradients = kOutputCount * sizeof(OutputFigures) / sizeof(double);

std::vector<std::string> MissingFigures(const Connection& database) {
  std::vector<std::string> names = FigureNames();
  for (Statement column = database.Query("PRAGMA table_info(_fuzzed)"); column.Next();)
    std::erase(names, column.Text(1));
  return names;
}

std::string ResultViews() {
  std::vector<std::string> later = FigureNames(), of_gradients, selects;
  for (const char* name : {"ratio", "rms", "bias", "max_error", "lse_error"}) std::erase(later, name);
  for (const Output& output : kGradients) {
    const auto is_own = [&](const std::string& name) { return name.starts_with(output.name); };
    std::ranges::copy_if(later, std::back_inserter(of_gradients), is_own);
    std::erase_if(later, is_own);
    selects.push_back(fmt::format(kGradientRows, fmt::arg("output", output.name)));
  }
  std::string views = kResultViews;
  for (const auto& [mark, text] : {std::pair("@later", Join(later, ", ")),
                                   {"@of_gradients", Join(of_gradients, ", ")},
                                   {"@gradient_rows", Join(selects, " UNION ALL ")}})
    boost::replace_all(views, mark, text);
  return views;
}

}  // namespace

void UpgradeSchema(const Connection& database) {
  Transaction transaction(database);
  const int64_t version = *database.QueryInt("PRAGMA user_version");
  if (version >= kSchemaVersion) return;  // Another process was quicker.
  if (version == 0) database.ExecuteScript(fmt::format("PRAGMA application_id = {}; {}", kApplicationId, kTables));
  if (database.QueryInt("SELECT 1 FROM runs WHERE status = 'running'")) {
    throw InputError(
        "{} must be upgraded, but a run of an older release is writing to it; let that end, or name "
        "another file with --db",
        database.path());
  }
  for (int verdict = 0; verdict < kVerdictCount; ++verdict)
    database.Execute("INSERT OR IGNORE INTO _verdict VALUES (?, ?)", verdict, Name(static_cast<Verdict>(verdict)));
  for (const std::string& name : MissingFigures(database))
    database.ExecuteScript(fmt::format("ALTER TABLE _fuzzed ADD {0} REAL; ALTER TABLE _pinned ADD {0} REAL", name));
  for (const char* view : {"findings", "gradients", "results", "_shown", "_result"})
    database.ExecuteScript(fmt::format("DROP VIEW IF EXISTS {}", view));
  database.ExecuteScript(fmt::format("{} PRAGMA user_version = {}", ResultViews(), kSchemaVersion));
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

std::string OutcomeColumns(bool with_gradients) {
  std::vector<std::string> names = FigureNames();
  if (!with_gradients) names.erase(names.begin() + kFirstOfGradients, names.begin() + kPastGradients);
  return fmt::format("verdict, output_hash, ns, sampled, {}", fmt::join(names, ", "));
}

Statement& BindOutcome(Statement& statement, const Outcome& outcome, bool with_gradients) {
  statement.And(static_cast<int>(outcome.verdict), outcome.output_hash,
                outcome.ns < 0 ? std::nullopt : std::optional(outcome.ns), int{outcome.sampled});
  const auto figures = std::bit_cast<FigureList>(outcome.figures);
  for (size_t n = 0; n < figures.size(); ++n)
    if (with_gradients || n < kFirstOfGradients || n >= kPastGradients) statement.And(figures[n]);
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
