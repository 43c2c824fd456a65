// attnfuzz completion: a script for each shell, which asks this program for the words that may come next.
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/words.h"
#include "cases/recipe/fields.h"
#include "cli/flags/case_source.h"
#include "cli/output/text.h"
#include "harness/catalog.h"
#include "harness/suites.h"

namespace attnfuzz {
namespace {

using Words = std::vector<std::string>;

const std::map<std::string, std::string> kScripts = {
    {"bash", R"sh(_attnfuzz() {
  mapfile -t COMPREPLY < <("$1" completion --line "${COMP_LINE:0:COMP_POINT}" 2>/dev/null)
}
complete -o default -F _attnfuzz attnfuzz
)sh"},
    {"zsh", R"sh(#compdef attnfuzz
_attnfuzz() {
  local -a found
  found=(${(f)"$(${~words[1]} completion --line "${(j: :)words[1,CURRENT-1]} $PREFIX" 2>/dev/null)"})
  compadd -a found || _files
}
if [[ $funcstack[1] == _attnfuzz ]]; then _attnfuzz "$@"; else compdef _attnfuzz attnfuzz; fi
)sh"},
    {"fish", R"sh(function __attnfuzz
  set -l program (commandline -opc)[1]
  $program completion --line (commandline -cp | string collect) 2>/dev/null
end
complete -c attnfuzz -a '(__attnfuzz)'
)sh"},
};

struct Arguments {
  std::string shell, line;
};

Words ValuesOf(const std::string& command, const std::string& option) {
  if (option == "--format")
    return command == "query" ? Words{"table", "csv", "json"} : Words{"safetensors", "npy", "cann"};
  if (option == "--dtype" || option == "--layout" || option == "--causal") return GetField(option.substr(2)).words;
  if (option == "--allow") return AllowanceNames(kEveryAllowance);
  if (option == "--empty-rows" || option == "--padded-rows") return {"zero", "nan", "any"};
  if (option == "--oracle") return {"fast", "exact"};
  if (option == "--emit") return {"python", "cpp"};
  if (option == "--device") return {"cpu", "cuda"};
  Words names;
  if (option != "-k" && option != "--kernel") return names;
  for (const BundledKernel& kernel : BundledKernels()) names.push_back(kernel.name);
  return names;
}

Words ArgumentsOf(const Syntax& command, const std::string& database) {
  const Words kinds = Split(command.positional, "|");
  const auto takes = [&](const char* kind) { return std::ranges::count(kinds, kind) > 0; };
  if (takes("SHELL")) return {"bash", "fish", "zsh"};
  Words words = takes("SUITE") ? Suites() : Words();
  if (!takes("ID") || !Database::Exists(database)) return words;
  for (const Finding& finding : LoadFindings(Database(database, Database::kExisting))) words.push_back(finding.id);
  return words;
}

// `typed` are the words before the one at the cursor. With no candidate, the shell completes a file's name.
Words Candidates(const std::vector<Syntax>& all, const Words& typed, const std::string& current) {
  const auto word =
      std::ranges::find_first_of(typed.begin() + 1, typed.end(), all.begin() + 1, all.end(), {}, {}, &Syntax::name);
  const Syntax& command = word == typed.end() ? all.front() : *std::ranges::find(all, *word, &Syntax::name);
  if (std::ranges::count(command.options, typed.back()) > 0) return ValuesOf(command.name, typed.back());
  Words words;
  if (current.starts_with('-')) {
    words = command.switches;
    words.insert(words.end(), command.options.begin(), command.options.end());
  } else if (word == typed.end()) {
    for (const Syntax& syntax : std::span(all).subspan(1)) words.push_back(syntax.name);
  } else {
    const auto db = std::ranges::find(typed, "--db");
    words = ArgumentsOf(command, db == typed.end() ? kDefaultDatabase : *std::next(db));
  }
  return words;
}

ExitCode Complete(const std::vector<Syntax>& all, const std::string& line) {
  Words typed = Split(line, " \t");
  std::string current;
  if (typed.size() > 1 && !line.ends_with(' ')) {
    current = typed.back();
    typed.pop_back();
  }
  for (const std::string& word : typed.empty() ? Words() : Candidates(all, typed, current)) {
    if (word.starts_with(current)) fmt::print("{}\n", Printable(word));
  }
  return kExitClean;
}

}  // namespace

Action DefineCompletion(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Positional("SHELL", arguments.shell, Command::kOptional, "bash, zsh or fish");
  command.Option("--line", arguments.line, "TEXT", "Print the words that complete this line. The scripts call this");
  command.Examples({R"sh(eval "$(attnfuzz completion bash)")sh", "attnfuzz completion fish | source"});
  return [&](const Context& context) {
    if (!arguments.line.empty()) return Complete(command.AllSyntax(), arguments.line);
    const auto script = kScripts.find(Lowercase(arguments.shell));
    if (script == kScripts.end()) throw InputError("the shell is bash, zsh or fish, not '{}'", arguments.shell);
    context.json ? PrintJson({{"shell", script->first}, {"script", script->second}}) : fmt::print("{}", script->second);
    return kExitClean;
  };
}

}  // namespace attnfuzz
