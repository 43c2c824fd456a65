#include "cli/output/rows.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <boost/algorithm/string/replace.hpp>
#include <nlohmann/json.hpp>

#include "base/words.h"
#include "cli/output/text.h"
#include "db/finding.h"

namespace attnfuzz {
namespace {

std::string CsvField(std::string text) {
  // A spreadsheet would take such a text for a formula.
  if (text.find_first_of("=+-@\t\r") == 0 && !ParseNumber(text)) text.insert(0, "'");
  if (text.find_first_of(",\"\r\n") == std::string::npos) return text;
  return '"' + boost::replace_all_copy(text, "\"", "\"\"") + '"';
}

std::string Cell(const Value& value, RowFormat format) {
  const auto* text = std::get_if<std::string>(&value);
  const auto* real = std::get_if<double>(&value);
  const auto* whole = std::get_if<int64_t>(&value);
  if (whole != nullptr) return fmt::to_string(*whole);
  switch (format) {
    case RowFormat::kJson: return text != nullptr ? DumpJson(*text) : real != nullptr ? DumpJson(*real) : "null";
    case RowFormat::kCsv: return text != nullptr ? CsvField(*text) : real != nullptr ? fmt::to_string(*real) : "";
    default: return text != nullptr ? *text : real != nullptr ? fmt::format("{:.6g}", *real) : "";
  }
}

}  // namespace

void PrintRows(Statement& statement, RowFormat format) {
  std::vector<std::string> names;
  for (int column = 0; column < statement.ColumnCount(); ++column)
    names.push_back(Cell(statement.ColumnName(column), format));
  std::vector<std::vector<std::string>> table = {names};
  bool more = statement.Next();  // Before anything is printed, since it may throw.
  if (format == RowFormat::kCsv) fmt::print("{}\n", fmt::join(names, ","));
  if (format == RowFormat::kJson) fmt::print("[");
  for (const char* separator = ""; more; more = statement.Next(), separator = ",\n ") {
    std::vector<std::string> cells;
    for (int column = 0; column < statement.ColumnCount(); ++column) {
      cells.push_back((format == RowFormat::kJson ? names[column] + ":" : "") + Cell(statement.Get(column), format));
    }
    if (format == RowFormat::kCsv) fmt::print("{}\n", fmt::join(cells, ","));
    if (format == RowFormat::kJson) fmt::print("{}{{{}}}", separator, fmt::join(cells, ","));
    if (format == RowFormat::kTable) table.push_back(std::move(cells));
  }
  if (format == RowFormat::kJson) fmt::print("]\n");
  if (format == RowFormat::kTable) PrintTable(table);
}

}  // namespace attnfuzz
