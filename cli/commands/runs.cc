#include "cli/command.h"
#include "cli/output/rows.h"
#include "db/database.h"

namespace attnfuzz {

Action DefineRuns(Command& command) {
  auto& last = command.Make<std::optional<int64_t>>();
  command.Option("--last", last, 1, "Only the latest runs");
  command.Examples({"attnfuzz runs --last 10"});
  return [&](const Context& context) {
    const Database database(context.db, Database::kExisting);
    database.MarkDeadRuns();
    const std::string columns =
        context.json ? "v.*" : "v.run, v.started, v.command, v.status, v.seconds, cases, findings, kernels";
    const std::string commits = context.json
                                    ? "commit_id"
                                    : "CASE WHEN repo != '' AND length(commit_id) >= 40 "
                                      "THEN substr(commit_id, 1, 10) || substr(commit_id, 41) ELSE commit_id END";
    Statement statement = database.Query(
        "SELECT " + columns + ", (SELECT group_concat(DISTINCT " + commits +
            ") FROM _entry WHERE run = r.number) AS commits "
            "FROM (SELECT * FROM _run ORDER BY started DESC LIMIT ?) r JOIN runs v ON v.run = r.id ORDER BY r.started",
        last.value_or(-1));
    PrintRows(statement, context.json ? RowFormat::kJson : RowFormat::kTable);
    return kExitClean;
  };
}

}  // namespace attnfuzz
