// Checks as JUnit XML: a suite for each kernel.
#include <fmt/format.h>

#include <boost/algorithm/string/replace.hpp>
#include <map>
#include <pugixml.hpp>
#include <sstream>

#include "cli/output/checks.h"

namespace attnfuzz {
namespace {

pugi::xml_node AddSuite(pugi::xml_node parent, const char* tag, const std::string& name, const Checks& checks,
                        double seconds) {
  pugi::xml_node suite = parent.append_child(tag);
  suite.append_attribute("name") = name.c_str();
  suite.append_attribute("tests") = checks.items.size();
  suite.append_attribute("failures") = checks.Count(Check::kFailed);
  suite.append_attribute("errors") = checks.Count(Check::kError);
  suite.append_attribute("time") = fmt::format("{:.3f}", seconds).c_str();
  return suite;
}

void AddTestCase(pugi::xml_node suite, const Check& check) {
  constexpr const char* kTags[] = {"error", "failure", "skipped"};
  pugi::xml_node test = suite.append_child("testcase");
  test.append_attribute("classname") = check.group.c_str();
  test.append_attribute("name") = check.name.c_str();
  if (check.state != Check::kPassed)
    test.append_child(kTags[check.state]).append_attribute("message") = check.message.c_str();
  const pugi::xml_node body = check.state <= Check::kFailed ? test.first_child() : test.append_child("system-out");
  body.text() = (check.text.empty() ? check.message : check.text).c_str();
}

}  // namespace

std::string JunitXml(const Checks& checks) {
  std::map<std::string, Checks> groups;
  std::map<std::pair<std::string, std::string>, int> uses;  // GitLab keeps only one test of each name.
  for (Check check : checks.items) {
    if (const int use = ++uses[{check.group, check.name}]; use > 1) check.name += fmt::format(" ({})", use);
    groups[check.group].items.push_back(std::move(check));
  }
  pugi::xml_document document;
  const pugi::xml_node all = AddSuite(document, "testsuites", "attnfuzz " + checks.command, checks, checks.seconds);
  for (const auto& [name, group] : groups) {
    pugi::xml_node suite = AddSuite(all, "testsuite", name, group, checks.seconds / static_cast<double>(groups.size()));
    suite.append_attribute("skipped") = group.Count(Check::kWarned);
    for (const Check& check : group.items) AddTestCase(suite, check);
  }
  std::ostringstream stream;
  document.save(stream, "  ");
  std::string xml = stream.str();
  for (const char* letter : {"\uFFFE", "\uFFFF"})
    boost::replace_all(xml, letter, "\uFFFD");  // Valid UTF-8, but not XML.
  return xml;
}

}  // namespace attnfuzz
