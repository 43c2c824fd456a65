#include "cli/command.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <list>

#include "cases/errors.h"
#include "cases/words.h"
#include "db/finding.h"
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
  throw InputError(fmt::format("{} '{}'{}", what, name,
                               suggestion.empty() ? fmt::format("; see `{} --help`", program) : suggestion));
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
      throw InputError(fmt::format("{} takes a whole number of {} or more, below 2^53, not '{}'",
                                   Split(names, ",").back(), least, text));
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

void Command::Examples(const std::vector<std::string>& lines) {
  app_.footer(fmt::format("Example{}:\n  {}", lines.size() == 1 ? "" : "s", fmt::join(lines, "\n  ")));
}

ExitCode RunCommandLine(std::span<const CommandInfo> commands, int argc, char** argv) {
  CLI::App app("Fuzzes attention kernels against an exact answer, with a verdict that needs no tolerance.", "attnfuzz");
  Context context{.db = "attnfuzz.db"};
  AddCommonOptions(app, context);
  app.set_version_flag("--version", fmt::format("attnfuzz {}", ProgramVersion()), "Print the version");
  app.footer("Example:\n  attnfuzz fuzz -k mine.py:attention --time 1m");
  app.allow_extras()->require_subcommand(0, 1);

  std::list<Command> defined;
  std::map<const CLI::App*, Action> actions;
  for (const CommandInfo& info : commands) {
    CLI::App& command = *app.add_subcommand(info.name, info.summary);
    actions[&command] = info.define(defined.emplace_back(command));
    AddCommonOptions(command, context);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& success) {
    app.exit(success);
    return kExitClean;
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    throw InputError(
        fmt::format("{}; see `attnfuzz {}--help`", error.what(), chosen.empty() ? "" : chosen[0]->get_name() + " "));
  }
  if (!app.remaining().empty()) ExplainExtra(app, app.remaining().front());
  if (app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kExitBadInput;
  }
  const CLI::App* chosen = app.get_subcommands().front();
  if (!chosen->remaining().empty()) ExplainExtra(*chosen, chosen->remaining().front());
  return actions.at(chosen)(context);
}

void PrintJson(const nlohmann::json& value) { fmt::print("{}\n", DumpJson(value)); }

}  // namespace attnfuzz
