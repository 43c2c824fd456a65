#include "cli/output/progress.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "cli/output/text.h"
#include "harness/interrupt.h"

namespace attnfuzz {
namespace {

constexpr double kQuietProgressSeconds = 60;  // Where standard error is no terminal.

std::string ProgressText(const Summary& summary) {
  int64_t findings = 0, undecided = 0, refused = 0;
  for (const KernelReport& kernel : summary.kernels) {
    findings += std::ssize(kernel.findings);
    undecided += kernel.totals.Count(Verdict::kUndecided);
    refused += kernel.totals.Count(Verdict::kRefused);
  }
  const double cases = static_cast<double>(summary.Cases()), percent = 100 / std::max(cases, 1.0);
  return fmt::format("{}  {}  {}/s  {:.0f}% undecided  {:.0f}% refused  {}{}", Duration(summary.seconds),
                     Counted(summary.Cases(), "case"),
                     Grouped(static_cast<int64_t>(cases / std::max(summary.seconds, 0.1))),
                     percent * static_cast<double>(undecided), percent * static_cast<double>(refused),
                     Counted(findings, "finding"), summary.locked ? "  waiting for the database" : "");
}

void SurviveClosedStreams() {
  std::signal(SIGPIPE, [](int) {});  // SIG_IGN would be inherited by the kernels.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);  // Or one of our pipes would get its number.
  }
}

}  // namespace

void Show(const std::string& text) {
  pollfd errors = {STDERR_FILENO, POLLOUT};
  if (poll(&errors, 1, 0) == 1 && errors.revents == POLLOUT) std::fputs(text.c_str(), stderr);
}

Summary RunWithProgress(const RunPlan& plan) {
  CatchInterrupts();
  SurviveClosedStreams();
  const bool live = isatty(STDERR_FILENO) != 0;
  double next_line = kQuietProgressSeconds;
  bool was_locked = false, samples = false;
  Summary summary = RunCampaign(plan, [&](const Summary& so_far) {
    if (!so_far.sampling.limit.empty() && !std::exchange(samples, true)) {
      Show(fmt::format("{}attnfuzz: to stay within {}, the database keeps only a sample of the results from now on\n",
                       live ? "\r\033[K" : "", so_far.sampling.limit));
    }
    if (live) {
      Show(fmt::format("\r{}\033[K", ProgressText(so_far)));
    } else if (so_far.seconds >= next_line || so_far.locked != was_locked) {
      next_line = so_far.seconds + kQuietProgressSeconds;
      was_locked = so_far.locked;
      Show(ProgressText(so_far) + "\n");
    }
  });
  if (live) Show("\r\033[K");
  return summary;
}

}  // namespace attnfuzz
