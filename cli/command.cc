#include "cli/command.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <cerrno>
#include <cmath>
#include <list>
#include <system_error>

#include "base/errors.h"
#include "base/limits.h"
#include "base/words.h"
#include "cli/output/text.h"
#include "db/finding.h"
#include "harness/catalog.h"
#include "harness/interrupt.h"
#include "harness/provenance.h"

namespace attnfuzz {
namespace {

void AddCommonOptions(CLI::App& app, Context& context) {
  app.add_option("--db", context.db, "The database. Default: attnfuzz.db")->type_name("FILE");
  app.add_flag("--json", context.json, "Print one JSON value");
}

// CLI11 reports an unknown word without saying what it might have been.
[[noreturn]] void ExplainExtra(const CLI::App& app, const std::string& word) {
  std::vector<std::string> known;
  if (word.starts_with('-')) {
    for (const CLI::Option* option : app.get_options()) {
      for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
    }
  } else {
    for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
  }
  const std::string name = word.substr(0, word.starts_with('-') ? word.find('=') : word.size());
  const std::string suggestion = Suggestion(name, known),
                    program = app.get_parent() != nullptr ? "attnfuzz " + app.get_name() : "attnfuzz";
  const char* what = word.starts_with('-') ? "unknown option"
                     : known.empty()       ? "unexpected argument"
                                           : "unknown command";
  throw InputError("{} '{}'{}", what, name,
                   suggestion.empty() ? fmt::format("; see `{} --help`", program) : suggestion);
}

Syntax SyntaxOf(const CLI::App& app) {
  Syntax syntax{app.get_name()};
  for (const CLI::Option* option : app.get_options()) {
    if (option->get_positional() && syntax.positional.empty()) syntax.positional = option->get_name();
    std::vector<std::string>& names = option->get_expected_min() == 0 ? syntax.switches : syntax.options;
    for (const std::string& name : option->get_snames()) names.push_back("-" + name);
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  return syntax;
}

// The files are written however the command ends, so that CI never shows a pass for one that failed.
ExitCode RunWithChecks(const Action& action, Context context, const std::string& name, const CheckFiles& files) {
  files.Begin(name, context.db);
  Checks checks{.command = name};
  context.checks = &checks;
  const double start = Now();
  const auto write = [&](Check::State state, const std::string& problem) {
    if (state != Check::kPassed && checks.Count(state) == 0) checks.items.push_back({"attnfuzz", name, state, problem});
    checks.seconds = Now() - start;
    files.Write(checks);
  };
  ExitCode code = kExitClean;
  try {
    code = action(context);
    FinishOutput();
  } catch (const Interrupted&) {
    write(Check::kError, "interrupted");
    throw;
  } catch (const std::exception& error) {
    write(Check::kError, error.what());
    throw;
  }
  write(code == kExitClean ? Check::kPassed : code == kExitFound ? Check::kFailed : Check::kError, "see its log");
  return code;
}

}  // namespace

void Command::Flag(const std::string& names, bool& value, const std::string& help) {
  app_.add_flag(names, value, help);
}

void Command::Flag(const std::string& names, std::string& value, const std::string& help) {
  app_.add_flag(names, value, help);
}

void Command::Option(const std::string& names, std::string& value, const std::string& value_name,
                     const std::string& help) {
  app_.add_option(names, value, help)->type_name(value_name)->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
}

void Command::Option(const std::string& names, std::optional<int64_t>& value, int64_t least, const std::string& help) {
  const auto parse = [&value, least, names](const std::string& text) {
    const double number = ParseNumber(text).value_or(-1);
    if (number < static_cast<double>(least) || number >= 0x1p53 || number != std::floor(number)) {
      throw InputError("{} takes a whole number of {} or more, below 2^53, not '{}'", Split(names, ",").back(), least,
                       text);
    }
    value = static_cast<int64_t>(number);
  };
  app_.add_option_function<std::string>(names, parse, help)
      ->type_name("N")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
}

void Command::Repeated(const std::string& names, std::vector<std::string>& values, const std::string& value_name,
                       const std::string& help) {
  app_.add_option(names, values, help)->type_name(value_name)->allow_extra_args(false);
}

void Command::Positional(const std::string& name, std::string& value, Need need, const std::string& help) {
  app_.add_option(name, value, help)->type_name("")->required(need == kRequired);
}

void Command::Positionals(const std::string& name, std::vector<std::string>& values, Need need,
                          const std::string& help) {
  app_.add_option(name, values, help)->type_name("")->required(need == kRequired);
}

void Command::ReportsChecks() {
  Option("--junit", check_files_.junit, "FILE", "Also write the outcome as JUnit XML");
  Option("--markdown", check_files_.markdown, "FILE", "Also write a summary for a pull request");
}

std::vector<Syntax> Command::AllSyntax() const {
  const CLI::App& program = *app_.get_parent();
  std::vector<Syntax> all = {SyntaxOf(program)};
  for (const CLI::App* command : program.get_subcommands({})) all.push_back(SyntaxOf(*command));
  return all;
}

void Command::Examples(const std::vector<std::string>& lines) {
  app_.footer(fmt::format("Example{}:\n  {}", lines.size() == 1 ? "" : "s", fmt::join(lines, "\n  ")));
}

ExitCode RunCommandLine(std::span<const CommandInfo> commands, int argc, char** argv) {
  CLI::App app("Fuzzes attention kernels against an exact answer, with a verdict that needs no tolerance.", "attnfuzz");
  Context context{.db = kDefaultDatabase};
  AddCommonOptions(app, context);
  app.set_version_flag("--version", fmt::format("attnfuzz {}", ProgramVersion()), "Print the version");
  bool prefix = false;
  app.add_flag("--prefix", prefix, "Print the folder that holds include/ and the CMake package");
  app.footer("Example:\n  attnfuzz fuzz -k mine.py:attention --time 1m");
  app.allow_extras()->require_subcommand(0, 1);

  std::list<Command> defined;
  std::map<const CLI::App*, std::pair<Action, const Command*>> actions;
  for (const CommandInfo& info : commands) {
    CLI::App& command = *app.add_subcommand(info.name, info.summary);
    Command& arguments = defined.emplace_back(command);
    actions[&command] = {info.define(arguments), &arguments};
    AddCommonOptions(command, context);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& success) {
    app.exit(success);
    return kExitClean;
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    throw InputError("{}; see `attnfuzz {}--help`", error.what(), chosen.empty() ? "" : chosen[0]->get_name() + " ");
  }
  if (!app.remaining().empty()) ExplainExtra(app, app.remaining().front());
  if (prefix) {
    fmt::print("{}\n", ResourceFolder().parent_path().parent_path().string());
    return kExitClean;
  }
  if (app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kExitBadInput;
  }
  const CLI::App* chosen = app.get_subcommands().front();
  if (!chosen->remaining().empty()) ExplainExtra(*chosen, chosen->remaining().front());
  context.db_is_given = app.count("--db") + chosen->count("--db") > 0;
  const auto& [action, command] = actions.at(chosen);
  const CheckFiles& files = command->check_files();
  return files ? RunWithChecks(action, context, chosen->get_name(), files) : action(context);
}

Complaint ComplaintOf(const std::exception& error) {
  if (dynamic_cast<const InputError*>(&error) != nullptr) return {Printable(error.what(), true), kExitBadInput};
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return {OutOfMemoryText(), kExitBadInput};
  if (const auto* failure = dynamic_cast<const std::system_error*>(&error);
      failure != nullptr && std::ferror(stdout) != 0)
    return {"cannot write to standard output: " + failure->code().message(), kExitBadInput};
  return {"internal error: " + Printable(error.what(), true), kExitInternal};
}

ExitCode ReportingErrors(const std::function<ExitCode()>& work) {
  const auto complain = [](const Complaint& complaint) {
    // fmt::print would throw if the terminal has gone.
    std::fputs(fmt::format("attnfuzz: {}\n", complaint.text).c_str(), stderr);
    return complaint.code;
  };
  try {
    const ExitCode code = work();
    FinishOutput();
    return code;
  } catch (const Interrupted&) {
    return complain({"interrupted", kExitBadInput});
  } catch (const std::exception& error) {
    return complain(ComplaintOf(error));
  }
}

void FinishOutput() {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
}

void PrintJson(const json& value) { fmt::print("{}\n", DumpJson(value)); }

}  // namespace attnfuzz
