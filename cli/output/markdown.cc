// Checks as Markdown for a pull request. All that a user or a kernel wrote stands in code, where it stays text.
#include <fmt/format.h>

#include "cli/output/checks.h"
#include "cli/output/text.h"

namespace attnfuzz {
namespace {

constexpr size_t kPartBytes = 30'000;  // Of the table and of the details. GitHub takes 65,536 characters in a comment.
constexpr size_t kMaxRows = 50;

// More backticks than any run of them in the text.
std::string Fence(std::string_view text, size_t least) {
  std::string fence(least, '`');
  while (text.find(fence) != std::string_view::npos) fence += '`';
  return fence;
}

std::string Code(const std::string& text) {
  if (text.empty()) return "";
  return fmt::format("{0}{1}{2}{1}{0}", Fence(text, 1), text.find('`') == std::string::npos ? "" : " ", text);
}

std::string Cell(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '|') escaped += escaped.ends_with('\\') ? " \\" : "\\";
    escaped += letter;
  }
  return Code(escaped);
}

std::string Outcome(const Checks& checks) {
  if (checks.Count(Check::kFailed) > 0) return Counted(checks.Count(Check::kFailed), "failure");
  return checks.Count(Check::kError) > 0 ? "error" : "passed";
}

}  // namespace

std::string MarkdownSummary(const Checks& checks) {
  constexpr const char* kLabels[] = {"**ERROR**", "**FAIL**", "warning", "pass"};
  std::string table, details;
  size_t rows = 0;
  for (const Check& check : checks.items) {
    const std::string row = fmt::format("| {} | {} | {} | {} |\n", kLabels[check.state], Cell(check.group),
                                        Cell(check.name), Cell(check.message));
    if (rows == kMaxRows || table.size() + row.size() > kPartBytes) break;
    table += row;
    ++rows;
    if (check.text.empty() || details.size() + check.text.size() > kPartBytes) continue;
    const std::string block =
        fmt::format("{0}text\n{1}{2}{0}\n", Fence(check.text, 3), check.text, check.text.ends_with('\n') ? "" : "\n");
    details += check.state <= Check::kFailed
                   ? "\n" + block
                   : fmt::format("\n<details><summary>Row {}</summary>\n\n{}\n</details>\n", rows, block);
  }
  std::string text = fmt::format("### attnfuzz {}: {}\n\n", checks.command, Outcome(checks));
  if (!checks.headline.empty()) text += Code(checks.headline) + "\n\n";
  text += "| Result | Kernel | Check | Summary |\n|---|---|---|---|\n" + table;
  if (rows < checks.items.size())
    text += fmt::format("\nAnd {} more, none worse than the last row.\n", checks.items.size() - rows);
  return text + details;
}

}  // namespace attnfuzz
