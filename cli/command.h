// How a command declares its arguments. Only command.cc sees the parsing library, whose header is slow to compile.
//
// To add a command: write `Action DefineName(Command&)` in a file of its own in commands/, and list it in main.cc.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/json_text.h"
#include "cli/output/checks.h"

namespace CLI {
class App;
}

namespace attnfuzz {

enum ExitCode { kExitClean = 0, kExitFound = 1, kExitBadInput = 2, kExitInternal = 3 };

// The options of every command.
struct Context {
  std::string db;
  bool json = false;
  bool db_is_given = false;
  Checks* checks = nullptr;  // For the command to fill, if --junit or --markdown is given.
};

// What a shell needs to complete a command.
struct Syntax {
  std::string name, positional;                // The name of its first positional argument, such as "ID|CASE".
  std::vector<std::string> switches, options;  // With their dashes. An option takes a value.
};

// Runs the command once its arguments are parsed. It throws InputError or InternalError, which main reports.
using Action = std::function<ExitCode(const Context&)>;

class Command {
 public:
  explicit Command(CLI::App& app) : app_(app) {}

  // A place for the arguments, which lives as long as the action.
  template <typename T>
  T& Make() {
    return *std::static_pointer_cast<T>(kept_.emplace_back(std::make_shared<T>()));
  }

  // `names` is like "-o,--output". `value_name` stands for the value in --help.
  void Flag(const std::string& names, bool& value, const std::string& help);
  // `names` is like "--name{default}", which also takes --name=VALUE.
  void Flag(const std::string& names, std::string& value, const std::string& help);
  void Option(const std::string& names, std::string& value, const std::string& value_name, const std::string& help);
  void Option(const std::string& names, std::optional<int64_t>& value, int64_t least, const std::string& help);
  void Repeated(const std::string& names, std::vector<std::string>& values, const std::string& value_name,
                const std::string& help);

  enum Need { kOptional, kRequired };
  void Positional(const std::string& name, std::string& value, Need need, const std::string& help);
  void Positionals(const std::string& name, std::vector<std::string>& values, Need need, const std::string& help);

  // Adds --junit and --markdown.
  void ReportsChecks();
  const CheckFiles& check_files() const { return check_files_; }

  // Of every command of the program, after that of the program itself.
  std::vector<Syntax> AllSyntax() const;

  // Whole command lines, shown at the end of --help.
  void Examples(const std::vector<std::string>& lines);

 private:
  CLI::App& app_;
  CheckFiles check_files_;
  std::vector<std::shared_ptr<void>> kept_;
};

struct CommandInfo {
  const char* name;
  const char* summary;
  Action (*define)(Command&);
};

// Parses the command line and runs the command that it names.
ExitCode RunCommandLine(std::span<const CommandInfo> commands, int argc, char** argv);

// What to tell the user of an exception.
struct Complaint {
  std::string text;
  ExitCode code;
};
Complaint ComplaintOf(const std::exception& error);

// Turns what `work` throws into a line on standard error and an exit code.
ExitCode ReportingErrors(const std::function<ExitCode()>& work);

// Flushes standard output. Throws std::system_error if any of it could not be written.
void FinishOutput();

// The one JSON value of --json, on standard output.
void PrintJson(const json& value);

}  // namespace attnfuzz
