#include "cli/output/checks.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/json_text.h"
#include "base/paths.h"
#include "cli/output/text.h"
#include "db/disk.h"
#include "db/finding.h"
#include "recordings/disk.h"

namespace attnfuzz {
namespace {

bool IsSameFile(const std::string& a, const std::string& b) {
  std::error_code unknown;  // Writing says what is wrong with a path that cannot be examined.
  return !a.empty() && !b.empty() &&
         (fs::absolute(a).lexically_normal() == fs::absolute(b).lexically_normal() || fs::equivalent(a, b, unknown));
}

// The way through JSON puts U+FFFD for each byte that is no part of valid UTF-8.
void Clean(std::string& text, bool keep_lines) {
  text = Printable(json::parse(DumpJson(Unpainted(text))).get<std::string>(), keep_lines);
}

}  // namespace

int64_t Checks::Count(Check::State state) const { return std::ranges::count(items, state, &Check::state); }

void CheckFiles::Begin(const std::string& command, const std::string& database) const {
  if (IsSameFile(junit, markdown)) throw InputError("--junit and --markdown name the same file");
  for (const std::string& path : {junit, markdown}) {
    CheckNotDatabase(path, database);
    std::error_code reported_on_writing;
    if (fs::path(path).has_parent_path()) fs::create_directories(fs::path(path).parent_path(), reported_on_writing);
  }
  const Checks unfinished{.command = command, .items = {{"attnfuzz", command, Check::kError, "it has not ended"}}};
  // What goes to a pipe or a terminal cannot be replaced later.
  const auto replaceable = [](const std::string& path) {
    std::error_code missing;
    return fs::is_other(path, missing) || path.starts_with("/dev/std") ? "" : path;
  };
  CheckFiles{replaceable(junit), replaceable(markdown)}.Write(unfinished);
}

void CheckFiles::Write(Checks checks) const {
  Clean(checks.headline, false);
  for (Check& check : checks.items) {
    for (std::string* line : {&check.group, &check.name, &check.message}) Clean(*line, false);
    Clean(check.text, true);
  }
  checks.items.sort([](const Check& a, const Check& b) { return a.state < b.state; });
  if (!junit.empty()) WriteTextFile(junit, JunitXml(checks));
  if (!markdown.empty()) WriteTextFile(markdown, MarkdownSummary(checks));
}

}  // namespace attnfuzz
