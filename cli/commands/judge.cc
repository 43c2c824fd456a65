// attnfuzz judge: verdicts on outputs that were recorded elsewhere.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "base/paths.h"
#include "base/words.h"
#include "cases/recipe/case_text.h"
#include "cli/flags/kernel_flags.h"
#include "cli/output/finding_text.h"
#include "cli/output/summary.h"
#include "cli/output/text.h"
#include "cli/recorded.h"
#include "db/run_writer.h"
#include "harness/provenance.h"
#include "recordings/reader.h"

namespace attnfuzz {
namespace {

constexpr const char* kUnnamedKernel = "recorded";

struct Flags {
  std::vector<std::string> paths, assignments;
  std::string lse_layout, commit;
  Metadata named;  // Of the flags that each give one entry.
  ReadOptions read;
  KernelFlags oracle;
  bool sample = false;
};

// A recording that has been read once and found sound. It is read again to be judged, so only one is in memory.
struct Item {
  std::string file, kernel;
  size_t entry;
  Rules rules;
};

struct Checked {
  ReadOptions read;
  std::vector<Item> items;
  std::vector<EntryInfo> entries;
  std::vector<std::pair<std::string, const char*>> left_out;  // A file, and why.
};

ReadOptions ReadOptionsOf(const Flags& flags) {
  ReadOptions options = flags.read;
  for (const std::string& assignment : flags.assignments) {
    const size_t equals = assignment.find('=');
    if (equals == std::string::npos) throw InputError("--set takes NAME=VALUE, not '{}'", assignment);
    options.overrides[assignment.substr(0, equals)] = assignment.substr(equals + 1);
  }
  for (const auto& [name, text] : flags.named)
    if (!text.empty()) options.overrides[name] = text;
  if (const std::string axes = Lowercase(flags.lse_layout); !axes.empty()) {
    if (axes != "th" && axes != "ht") throw InputError("--lse-layout is TH or HT, not '{}'", flags.lse_layout);
    options.lse_heads_first = axes == "ht";
  }
  return options;
}

// A kernel's entry lists every allowance that one of its recordings has.
size_t AddToEntry(std::vector<EntryInfo>& entries, const std::string& kernel, const OutputAllowances& allow) {
  const size_t index = std::ranges::find(entries, kernel, &EntryInfo::kernel) - entries.begin();
  if (index == entries.size()) entries.push_back({.kernel = kernel, .device = "recorded"});
  entries[index].allow = Join(AllowanceNames(ParseAllowances(entries[index].allow) | allow), ",");
  return index;
}

Checked CheckRecordings(const Flags& flags, const Settings& settings) {
  Checked checked{ReadOptionsOf(flags)};
  std::vector<fs::path> files;
  for (const std::string& path : flags.paths) {
    const FoundRecordings found = FindRecordings(path);
    files.insert(files.end(), found.recordings.begin(), found.recordings.end());
    for (const fs::path& file : found.left_out) checked.left_out.emplace_back(file, "is no part of a recording");
  }
  checked.read.several = files.size() > 1;
  for (const fs::path& file : files) {
    const Recording recording = ReadRecording(file, checked.read);
    if (recording.had_dropout) {
      checked.left_out.emplace_back(file, "has no output, as the call had dropout");
      continue;
    }
    const Rules rules = Within(file.string(), [&] { return RulesOf(recording, settings); });
    const std::string kernel = recording.kernel.empty() ? kUnnamedKernel : recording.kernel;
    checked.items.push_back({file.string(), kernel, AddToEntry(checked.entries, kernel, rules.allow), rules});
  }
  if (checked.items.empty()) {
    throw InputError(
        "every call was captured with dropout, and so without its output; capture the model after eval(), or give the "
        "calls to `attnfuzz replay`");
  }
  const Commit commit = settings.repo.empty() ? Commit{settings.commit} : CommitOf(settings, {});
  for (EntryInfo& entry : checked.entries) {
    entry.commit_id = commit.id;
    entry.repo = commit.repo;
    entry.subject = commit.subject;
  }
  return checked;
}

Check CheckOf(const Item& item, const Recording& recording, const Case& shape, const Judged& judged) {
  const Result& result = judged.result;
  const Figures& figures = result.figures;
  Check check{item.kernel, item.file};
  std::string label = "pass", lines;
  if (IsFailure(result.verdict)) {
    check.state = Check::kFailed;
    label = Paint("FAIL", Colour::kRed);
    check.message = Name(result.verdict);
    if (result.verdict == Verdict::kOverBudget) check.message += fmt::format(", {:.5g}x", figures.ratio);
    lines = fmt::format("  case    {}\n  worst   {}\n", Printable(Describe(shape)), result.Detail());
    for (const auto& names : judged.fits)
      lines += fmt::format("  {:<7} {}\n", &names == judged.fits.data() ? "fits" : "or", FitText(names));
  } else if (result.verdict == Verdict::kUndecided) {
    check.state = Check::kWarned;
    label = "undecided";
    check.message = "proves nothing: f32 cannot resolve its scores, or zeros would pass";
  } else {
    check.message = fmt::format("{:.3g} of the budget, rms {:.3g}", figures.ratio, figures[kOut].rms);
    for (const Output& output : kGradients)
      if (!std::isnan(figures[output.id].rms))
        check.message += fmt::format(", {}_rms {:.3g}", output.name, figures[output.id].rms);
  }
  if (result.sampled) lines += "  sampled: the other rows were only checked to be finite\n";
  if (!recording.ignored.empty()) lines += fmt::format("  ignored {}\n", Printable(Join(recording.ignored, ", ")));
  check.text = fmt::format("{} {}  {}\n{}", label, Printable(item.file), check.message, lines);
  return check;
}

ExitCode Run(const Flags& flags, const Context& context) {
  Settings settings = flags.oracle.Parsed();
  settings.commit = flags.commit;
  settings.all_rows |= !flags.sample;  // No other case will show a fault in the rows that a sample misses.
  const Checked checked = CheckRecordings(flags, settings);
  const Database database(context.db, Database::kCreate);
  RunWriter run(database, {.command = "judge", .machine = MachineKind(), .version = std::string(ProgramVersion())},
                checked.entries);
  json results = json::array();
  int64_t failed = 0, undecided = 0;
  for (const Item& item : checked.items) {
    const Recording recording = ReadRecording(item.file, checked.read);
    Judged judged = JudgeRecording(recording, item.rules, settings, Depth::kThorough);
    Result& result = judged.result;
    result.output_hash = HashOutput(recording.call.attention, recording.outputs);
    const Case shape = CaseOf(recording);
    run.AddJudged(item.entry, shape, HashInputs(recording.call.attention), item.file, result);
    run.FlushIfDue();
    failed += IsFailure(result.verdict);
    undecided += result.verdict == Verdict::kUndecided;
    results.push_back(JudgedJson(recording, shape, judged));
    results.back().update({{"file", item.file}, {"kernel", item.kernel}});
    const Check check = CheckOf(item, recording, shape, judged);
    if (!context.json) fmt::print("{}", check.text);
    if (context.checks != nullptr) context.checks->items.push_back(check);
  }
  run.Flush("finished");
  std::vector<std::string> left_out;
  for (const auto& [file, why] : checked.left_out) {
    left_out.push_back(file);
    if (!context.json) fmt::print("left out {}, which {}\n", Printable(file), why);
  }
  const std::string last_line = fmt::format(
      "run {}: {} passed, {} failed, {} undecided{}", run.id(), std::ssize(results) - failed - undecided, failed,
      undecided, left_out.empty() ? "" : fmt::format("; {} left out", Counted(std::ssize(left_out), "file")));
  if (context.checks != nullptr) context.checks->headline = last_line;
  context.json ? PrintJson({{"run", run.id()}, {"results", results}, {"left_out", left_out}})
               : fmt::print("{}\n", last_line);
  if (failed > 0) return kExitFound;
  for (size_t n = 0; n < checked.entries.size(); ++n) {
    if (run.totals(n).Count(Verdict::kPass) == 0)
      throw InputError("nothing was decided on {}: every recording is undecided", checked.entries[n].kernel);
  }
  return kExitClean;
}

}  // namespace

Action DefineJudge(Command& command) {
  auto& flags = command.Make<Flags>();
  command.Positionals("FILE|DIR", flags.paths, Command::kRequired, "Recordings, or folders of them");
  command.Option("-k,--kernel", flags.named["kernel"], "NAME",
                 "The name to log. Like the flags below, it overrides the metadata");
  command.Option("--layout", flags.named["layout"], "L", "BHSD, BSHD or BSH");
  command.Option("--scale", flags.named["scale"], "X", "The factor of the scores");
  command.Option("--causal", flags.named["causal"], "RULE", "none, top_left or bottom_right");
  command.Repeated("--set", flags.assignments, "NAME=VALUE", "Any other metadata, such as window_left=63");
  command.Repeated("--ignore", flags.read.ignored, "NAME", "A tensor or metadata that the kernel never got");
  command.Flag("--sample", flags.sample, "Judge a sample of a large call's rows, and only that the others are finite");
  command.Option("--output", flags.read.output, "FILE",
                 "The kernel's output: an .npy, or a raw file for a CANN folder");
  command.Option("--lse", flags.read.lse, "FILE", "Its LSE, likewise");
  command.Option("--lse-layout", flags.lse_layout, "TH|HT",
                 "The axes of a raw LSE. Default: TH, but HT for golden_gpu_lse.bin");
  command.Option("--cann", flags.read.cann, "ARGS", "The ten arguments of a CANN folder, in place of its args.txt");
  command.Option("--commit", flags.commit, "ID", "The commit to log. Default: the HEAD of --repo, or none");
  flags.oracle.DefineOnly(
      command, {"allow", "empty-rows", "padded-rows", "max-rms", "track-only", "oracle", "all-rows", "repo"});
  command.ReportsChecks();
  command.Examples({"attnfuzz judge call.safetensors --causal top_left", "attnfuzz judge cann-data/ --output out.bin"});
  return [&](const Context& context) { return Run(flags, context); };
}

}  // namespace attnfuzz
