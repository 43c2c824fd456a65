#include <csignal>
#include <cstdio>

#include "cli/api_server.h"
#include "cli/command.h"
#include "cli/output/text.h"
#include "harness/git.h"

namespace attnfuzz {

using Definition = Action(Command&);
Definition DefineFuzz, DefineFindings, DefineRepro, DefineMinimize, DefineReplay, DefineJudge, DefineExport,
    DefineBench, DefineDrift, DefineBisect, DefineRuns, DefineKernels, DefineQuery, DefineReport, DefineMerge,
    DefinePrune, DefineSlurm, DefineCases, DefineCompletion;

constexpr CommandInfo kCommands[] = {
    {"fuzz", "Search for failures, minimize them, and log every case", DefineFuzz},
    {"findings", "List the findings, or explain one", DefineFindings},
    {"repro", "Run one case again, or write a program that does", DefineRepro},
    {"minimize", "Shrink a failing case", DefineMinimize},
    {"replay", "Run pinned cases or recorded calls as a run", DefineReplay},
    {"cases", "List the cases of a suite, a file or a folder of recordings", DefineCases},
    {"judge", "Judge outputs that were recorded elsewhere", DefineJudge},
    {"export", "Write the inputs, the answer and the budget of cases to files", DefineExport},
    {"bench", "Time pinned shapes with Google Benchmark, and log every repetition", DefineBench},
    {"drift", "Show how error, verdicts and speed changed between runs or commits", DefineDrift},
    {"bisect", "Find the commit that brought a finding or a drift", DefineBisect},
    {"runs", "List the runs", DefineRuns},
    {"kernels", "List the bundled kernels, and say which are usable", DefineKernels},
    {"query", "Run a read-only SQL query on the database", DefineQuery},
    {"report", "Plot the database as one HTML file", DefineReport},
    {"merge", "Add other databases to this one", DefineMerge},
    {"prune", "Drop old passing fuzz results, and give their space back", DefinePrune},
    {"slurm", "Search on a Slurm cluster, and merge the results", DefineSlurm},
    {"completion", "Print the script that makes bash, zsh or fish complete attnfuzz's words", DefineCompletion},
};

}  // namespace attnfuzz

int main(int argc, char** argv) {
  using namespace attnfuzz;
  std::signal(SIGXFSZ, SIG_IGN);  // A file that cannot grow is an error to report, like a full disk.
  if (argc == 3 && argv[1] == kServeApi) return ReportingErrors([&] { return ServeApi(std::stoi(argv[2])); });
  ForgetGitEnvironment();
  const int code = ReportingErrors([&] { return RunCommandLine(kCommands, argc, argv); });
  for (const std::string& refusal : GitRefusals())
    std::fputs(("attnfuzz: " + Printable(refusal) + "\n").c_str(), stderr);
  return code;
}
