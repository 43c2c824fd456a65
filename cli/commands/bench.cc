#include "history/bench/bench.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <deque>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "base/paths.h"
#include "cases/recipe/case_text.h"
#include "cli/flags/case_source.h"
#include "cli/flags/kernel_flags.h"
#include "cli/output/text.h"
#include "db/disk.h"
#include "harness/entry.h"
#include "harness/interrupt.h"
#include "harness/provenance.h"
#include "harness/suites.h"
#include "recordings/disk.h"

namespace attnfuzz {
namespace {

constexpr int64_t kMaxRepetitions = 100'000;

struct Arguments {
  KernelFlags kernels;
  CaseSources cases;
  std::optional<int64_t> repetitions;
  std::string repetition_time, output;
};

// Three digits and a metric prefix: "41.2 GFLOP/s", "870 us".
std::string Metric(double value, std::string_view unit) {
  constexpr std::string_view kPrefixes[] = {"n", "u", "m", "", "k", "M", "G", "T", "P"};
  size_t prefix = 0;
  for (value *= 1e9; value >= 999.5 && prefix + 1 < std::size(kPrefixes); ++prefix) value /= 1000;
  return fmt::format("{:.3g} {}{}", value, value == 0 ? "" : kPrefixes[prefix], unit);
}

double PerSecond(double amount, const Measurement& m) { return 1e9 * amount / m.MedianNs(); }

void PrintReport(const BenchReport& report, const std::vector<Kernel*>& kernels) {
  std::vector<std::vector<std::string>> rows = {
      {"case", "kernel", "median", "spread", "FLOP/s", "bytes/s", "repetitions"}};
  std::map<std::pair<size_t, std::string>, int64_t> skipped;
  for (const Measurement& m : report.measurements) {
    if (m.status == Measurement::kSkipped) ++skipped[{m.kernel, m.reason}];
    if (m.status != Measurement::kTimed) continue;
    rows.push_back({Describe(m.c), kernels[m.kernel]->name(), Metric(1e-9 * m.MedianNs(), "s"),
                    fmt::format("{:.1f}%", 100 * m.Spread()), Metric(PerSecond(m.cost.flops, m), ""),
                    Metric(PerSecond(m.cost.bytes, m), ""),
                    fmt::format("{} x {}", m.repetitions.size(), Counted(m.calls, "call"))});
  }
  if (rows.size() > 1) PrintTable(rows);
  for (const auto& [key, count] : skipped) {
    fmt::print("{}: skipped {}: {}\n", Printable(kernels[key.first]->name()), Counted(count, "case"),
               Printable(key.second));
  }
  for (const Measurement& m : report.measurements) {
    if (m.status != Measurement::kFailed) continue;
    fmt::print("{} {}  {}\n  case    {}\n  rerun   attnfuzz {} {}\n", Paint("FAIL", Colour::kRed),
               Printable(kernels[m.kernel]->name()), Printable(m.reason), Printable(Describe(m.c)),
               m.again ? "bench" : "repro",
               Printable(IdText(CaseId(m.c)) + " -k " + ShellQuote(kernels[m.kernel]->name())));
  }
}

json ReportJson(const BenchReport& report, const std::vector<Kernel*>& kernels) {
  json value = {{"machine", MachineKind()},
                {"interrupted", report.interrupted},
                {"timings", json::array()},
                {"skipped", json::array()},
                {"failed", json::array()}};
  for (const Measurement& m : report.measurements) {
    json item = {{"kernel", kernels[m.kernel]->name()}, {"case_id", IdText(CaseId(m.c))}, {"case", CaseJson(m.c)}};
    if (m.status != Measurement::kTimed) {
      item["reason"] = m.reason;
      value[m.status == Measurement::kSkipped ? "skipped" : "failed"].push_back(item);
      continue;
    }
    item.update({{"ns", m.MedianNs()},
                 {"spread", m.Spread()},
                 {"repetitions", m.repetitions.size()},
                 {"calls", m.calls},
                 {"flops", m.cost.flops},
                 {"bytes", m.cost.bytes},
                 {"flops_per_second", PerSecond(m.cost.flops, m)},
                 {"bytes_per_second", PerSecond(m.cost.bytes, m)}});
    value["timings"].push_back(item);
  }
  return value;
}

BenchOptions OptionsOf(const Arguments& arguments) {
  if (arguments.repetitions > kMaxRepetitions)
    throw InputError("--repetitions is at most {}", Grouped(kMaxRepetitions));
  BenchOptions options{.repetitions = arguments.repetitions};
  if (!arguments.repetition_time.empty())
    options.seconds = ParseDuration(arguments.repetition_time, "--repetition-time");
  if (isatty(STDERR_FILENO) == 0) return options;
  options.progress = [next = 0.0](int64_t done, int64_t planned) mutable {
    if (Now() < next) return;
    next = Now() + 0.5;
    fmt::print(stderr, "\r{} of {} repetitions", Grouped(done), Grouped(planned));
  };
  return options;
}

// A file that cannot be written should be known before the time is spent.
void CheckOutput(const std::string& path, const std::string& database) {
  CheckNotDatabase(path, database);
  std::error_code missing;
  const bool existed = fs::exists(fs::symlink_status(path, missing));
  if (!std::ofstream(path, std::ios::app)) throw InputError("cannot write {}: {}", path, std::strerror(errno));
  if (!existed) fs::remove(path);
}

ExitCode ExitCodeOf(const BenchReport& report, const std::vector<Kernel*>& kernels) {
  if (std::ranges::count(report.measurements, Measurement::kFailed, &Measurement::status) > 0) return kExitFound;
  if (report.interrupted && InterruptingSignal() != SIGINT) throw Interrupted();
  for (size_t n = 0; n < kernels.size(); ++n) {
    const auto is_timed = [&](const Measurement& m) { return m.kernel == n && m.status == Measurement::kTimed; };
    if (std::ranges::any_of(report.measurements, is_timed)) continue;
    if (report.interrupted) throw Interrupted();
    throw InputError("nothing was timed on {}, since every case was skipped or refused; name a case that it takes",
                     kernels[n]->name());
  }
  return kExitClean;
}

ExitCode RunBench(const Arguments& arguments, const Context& context) {
  const double start = Now();
  const BenchOptions options = OptionsOf(arguments);
  std::vector<Case> cases = arguments.cases.sources.empty() ? ReadSuite("bench") : std::vector<Case>();
  NamedCases named;
  for (const std::string& source : arguments.cases.sources) {
    named = FindCases(source, context.db);
    cases.insert(cases.end(), named.cases.begin(), named.cases.end());
  }
  cases = arguments.cases.InEachType(std::move(cases));
  const std::vector<Settings> all =
      arguments.cases.sources.size() == 1 ? arguments.kernels.ResolveFor(named) : arguments.kernels.Resolve();
  CatchInterrupts();
  std::deque<Kernel> started;
  std::vector<Kernel*> kernels;
  std::vector<EntryInfo> entries;
  for (const Settings& settings : all) {
    kernels.push_back(&started.emplace_back(settings));
    entries.push_back(EntryOf(started.back()));
  }
  const Database database(context.db, Database::kCreate);
  if (!arguments.output.empty()) CheckOutput(arguments.output, context.db);
  RunWriter run(database, {.command = "bench", .machine = MachineKind(), .version = std::string(ProgramVersion())},
                entries);
  const BenchReport report = Bench(kernels, cases, options, database, run);
  run.Flush(report.interrupted ? "interrupted" : "finished");
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\033[K");

  if (context.json) {
    json value = ReportJson(report, kernels);
    value["run"] = run.id();
    value["seconds"] = Now() - start;
    PrintJson(value);
  } else {
    PrintReport(report, kernels);
    fmt::print("run {} {} {} on {}\n", run.id(), report.interrupted ? "was interrupted after" : "took",
               Duration(Now() - start), MachineKind());
  }
  if (!arguments.output.empty() && !report.benchmark_json.empty())
    WriteTextFile(arguments.output, report.benchmark_json);
  return ExitCodeOf(report, kernels);
}

}  // namespace

Action DefineBench(Command& command) {
  auto& arguments = command.Make<Arguments>();
  command.Positionals("CASE|FILE|SUITE", arguments.cases.sources, Command::kOptional,
                      "Lines of JSON, files of them, ids or suites. Default: the suite bench");
  arguments.cases.DefineTypes(command);
  command.Option("--repetitions", arguments.repetitions, 1,
                 "For each kernel and case. Default: as many as fit in a second, from 10 to 200");
  command.Option("--repetition-time", arguments.repetition_time, "T", "The length of a repetition. Default: 4ms");
  command.Option("-o,--output", arguments.output, "FILE", "Also write Google Benchmark's JSON");
  arguments.kernels.Define(command);
  command.Examples({"attnfuzz bench -k cpu.flash -k torch.flash",
                    R"(attnfuzz bench '{"dtype":"f16","q_len":1,"kv_len":8192,"head_dim":128}' -k mine.py:attend)"});
  return [&](const Context& context) { return RunBench(arguments, context); };
}

}  // namespace attnfuzz
