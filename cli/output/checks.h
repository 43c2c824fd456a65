// What a command found, in the one shape from which the files for CI are written: --junit and --markdown.
#pragma once

#include <list>
#include <string>

namespace attnfuzz {

struct Check {
  enum State { kError /* Nothing can be concluded. */, kFailed, kWarned, kPassed };

  std::string group, name;  // The kernel, and what about it.
  State state = kPassed;
  std::string message;  // One line.
  std::string text;     // As a terminal would show it.
};

struct Checks {
  std::string command, headline;
  double seconds = 0;
  std::list<Check> items;

  int64_t Count(Check::State state) const;
};

// Both take text that is valid UTF-8 and has no control character but newlines.
std::string JunitXml(const Checks& checks);
std::string MarkdownSummary(const Checks& checks);

struct CheckFiles {
  std::string junit, markdown;

  explicit operator bool() const { return !junit.empty() || !markdown.empty(); }

  // Writes that the command has not ended, so that a bad path shows at once and a killed run leaves no stale pass.
  void Begin(const std::string& command, const std::string& database) const;

  // Throws InputError.
  void Write(Checks checks) const;
};

}  // namespace attnfuzz
