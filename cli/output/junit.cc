// Checks as JUnit XML: a suite for each kernel.
#include <fmt/format.h>

#include <map>

#include "cli/output/checks.h"

namespace attnfuzz {
namespace {

std::string Escaped(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    switch (letter) {
      case '&': escaped += "&amp;"; break;
      case '<': escaped += "&lt;"; break;
      case '>': escaped += "&gt;"; break;
      case '"': escaped += "&quot;"; break;
      default: escaped += letter;
    }
    // U+FFFE and U+FFFF are valid UTF-8, but not XML.
    if (escaped.ends_with("\xEF\xBF\xBE") || escaped.ends_with("\xEF\xBF\xBF")) escaped.back() = '\xBD';
  }
  return escaped;
}

std::string Counts(const Checks& checks) {
  return fmt::format(R"(tests="{}" failures="{}" errors="{}")", checks.items.size(), checks.Count(Check::kFailed),
                     checks.Count(Check::kError));
}

std::string TestCase(const Check& check) {
  const std::string message = Escaped(check.message), text = Escaped(check.text.empty() ? check.message : check.text);
  std::string body;
  if (check.state <= Check::kFailed) {
    body = fmt::format(R"(<{0} message="{1}">{2}</{0}>)", check.state == Check::kError ? "error" : "failure", message,
                       text);
  } else {
    if (check.state == Check::kWarned) body = fmt::format(R"(<skipped message="{}"/>)", message);
    body += fmt::format("<system-out>{}</system-out>", text);
  }
  return fmt::format("    <testcase classname=\"{}\" name=\"{}\">{}</testcase>\n", Escaped(check.group),
                     Escaped(check.name), body);
}

}  // namespace

std::string JunitXml(const Checks& checks) {
  std::map<std::string, Checks> groups;
  std::map<std::pair<std::string, std::string>, int> uses;  // GitLab keeps only one test of each name.
  for (Check check : checks.items) {
    if (const int use = ++uses[{check.group, check.name}]; use > 1) check.name += fmt::format(" ({})", use);
    groups[check.group].items.push_back(std::move(check));
  }
  std::string xml =
      fmt::format("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"attnfuzz {}\" {} time=\"{:.3f}\">\n",
                  checks.command, Counts(checks), checks.seconds);
  for (const auto& [name, group] : groups) {
    xml += fmt::format("  <testsuite name=\"{}\" {} skipped=\"{}\" time=\"{:.3f}\">\n", Escaped(name), Counts(group),
                       group.Count(Check::kWarned), checks.seconds / static_cast<double>(groups.size()));
    for (const Check& check : group.items) xml += TestCase(check);
    xml += "  </testsuite>\n";
  }
  return xml + "</testsuites>\n";
}

}  // namespace attnfuzz
