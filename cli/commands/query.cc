
#include "base/words.h"
#include "cli/command.h"
#include "cli/output/rows.h"
#include "db/database.h"

namespace attnfuzz {
namespace {

struct Arguments {
  std::string sql, format = "table";
  bool csv = false;
};

RowFormat FormatOf(const Arguments& arguments, const Context& context) {
  const std::string name = context.json ? "json" : arguments.csv ? "csv" : Lowercase(arguments.format);
  if (name != "table" && name != "csv" && name != "json")
    throw InputError("--format is table, csv or json, not '{}'", name);
  return name == "table" ? RowFormat::kTable : name == "csv" ? RowFormat::kCsv : RowFormat::kJson;
}

}  // namespace

Action DefineQuery(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Positional("SQL", arguments.sql, Command::kRequired,
                     "One statement, on the views results, gradients, runs, totals, timings and findings");
  command.Option("--format", arguments.format, "F", "table (the default), csv or json");
  command.Flag("--csv", arguments.csv, "The same as --format csv");
  command.Examples({R"(attnfuzz query "SELECT kernel, dtype, max(ratio) FROM results GROUP BY 1, 2")"});
  return [&](const Context& context) {
    const RowFormat format = FormatOf(arguments, context);
    const Database database(context.db, Database::kExisting);
    Statement statement = database.UserQuery(arguments.sql);
    PrintRows(statement, format);
    return kExitClean;
  };
}

}  // namespace attnfuzz
