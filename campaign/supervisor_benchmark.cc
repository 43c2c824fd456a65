// How many results a second the supervisor logs. Its jobs are stand-ins that run no kernel: they send the cases of a
// real generator with made-up figures as fast as they are taken, and reports of a real size as often as a real job.
//
//   supervisor_benchmark DATABASE JOBS SECONDS [MAX_DB_BYTES]
#include <fmt/format.h>
#include <unistd.h>

#include <ctime>
#include <nlohmann/json.hpp>

#include "campaign/supervisor.h"
#include "cases/recipe/case_text.h"
#include "db/database.h"
#include "harness/interrupt.h"
#include "search/generator.h"

namespace attnfuzz {
namespace {

constexpr int kCases = 20'000;

struct Sample {
  CaseRow row;
  Outcome outcome;
};

std::vector<Sample> DrawSamples(Coverage& coverage) {
  const Generator generator{Domain()};
  Random random(1);
  std::vector<Sample> samples;
  while (samples.size() < kCases) {
    const std::optional<Case> c = generator.Draw(random, 1e6);
    if (!c) continue;
    coverage.met.AddAll(ClassesOf(*c));
    Outcome outcome{.verdict = Verdict::kPass, .output_hash = CaseId(*c), .ns = random.Between(1000, 1'000'000)};
    for (const Output& output : kOutputs) {
      const bool has_it = !IsGradient(output.id) || (c->backward && (output.id != kDsinks || c->sinks != Sinks::kNone));
      if (has_it) outcome.figures[output.id] = {random.Unit(), random.Unit(), random.Unit(), random.Unit()};
    }
    outcome.figures.ratio = outcome.figures.row_ratio = random.Unit();
    samples.push_back({CaseRow::Of(*c), outcome});
  }
  return samples;
}

double OwnCpuSeconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

void Measure(const std::string& path, int jobs, double seconds, std::optional<int64_t> max_bytes) {
  Coverage coverage;
  const std::vector<Sample> samples = DrawSamples(coverage);
  const std::string reports = EncodeReports({{.entry = {.kernel = "stand-in"}, .covered = {.coverage = coverage}}});
  const RunPlan plan{.command = "fuzz",
                     .database = path,
                     .kernels = {Settings::Parse("stand-in", {})},
                     .jobs = jobs,
                     .room = {max_bytes},
                     .search = true,
                     .seconds = seconds};
  const double end = Now() + seconds;
  const auto stand_in = [&](const JobShare& share, Channel& channel) {
    channel.Send(Message::kReports, reports);
    channel.AwaitSaved();
    double next_report = Now() + ReportSeconds(plan);
    for (int64_t drawn = 1; Now() < end; ++drawn) {
      const Sample& sample = samples[(drawn + share.seed) % samples.size()];
      channel.Send(Message::kFuzzed, {0, drawn, sample.row.plain, sample.outcome}, sample.row.members);
      if (Now() < next_report) continue;
      channel.Send(Message::kReports, reports);
      next_report = Now() + ReportSeconds(plan);
    }
    channel.Send(Message::kReports, reports);
    _exit(0);
  };

  const double start = Now(), cpu_start = OwnCpuSeconds();
  const Summary summary = Supervise(plan, stand_in, [](const Summary&) {});
  const double wall = Now() - start, cpu = OwnCpuSeconds() - cpu_start;
  const int64_t logged = Database(path, Database::kExisting).QueryInt("SELECT count(*) FROM _fuzzed").value();
  if (!summary.error.empty()) throw std::runtime_error(summary.error);
  const json figures = {{"results", summary.Cases()}, {"logged", logged}, {"seconds", wall}, {"cpu_seconds", cpu}};
  fmt::print("{}\n", figures.dump());
}

}  // namespace
}  // namespace attnfuzz

int main(int argc, char** argv) {
  try {
    if (argc != 4 && argc != 5)
      throw std::invalid_argument("usage: supervisor_benchmark DATABASE JOBS SECONDS [MAX_DB_BYTES]");
    attnfuzz::Measure(argv[1], std::stoi(argv[2]), std::stod(argv[3]),
                      argc == 5 ? std::optional(std::stoll(argv[4])) : std::nullopt);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
