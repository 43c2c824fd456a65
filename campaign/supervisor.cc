#include "campaign/supervisor.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <list>
#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "campaign/job.h"
#include "cases/recipe/case_text.h"
#include "harness/interrupt.h"
#include "harness/provenance.h"
#include "kernels/wire.h"

namespace attnfuzz {
namespace {

// From the order to stop: for a job to send its last report, and after a signal, for the database to take it.
constexpr double kStopSeconds = 1, kLastSaveSeconds = 1.4;
constexpr double kBriefLockSeconds = 0.02;     // While the jobs run, the supervisor has other things to do than wait.
constexpr size_t kMaxUnsavedRows = 1'000'000;  // Then the jobs wait too.
constexpr double kProgressSeconds = 0.25;
constexpr int64_t kLeastBarrenCases = 2000;  // With no new triple, before more time is said to add none.
constexpr int kJobsForLargePages = 32;
constexpr int kMaxReplacements = 20, kSleepMs = 10;

// How long the database may stay locked. Merging or pruning a night takes minutes.
double LockSeconds() { return ParseDuration(EnvironmentOr("ATTNFUZZ_LOCK_WAIT", "600"), "ATTNFUZZ_LOCK_WAIT"); }

struct RunningJob {
  JobShare share;
  Channel channel;
  pid_t pid = -1;  // Until it has ended.
  int64_t drawn = 0;
  bool has_logged = false;
  std::vector<KernelReport> reports;
};

// What the supervisor counts of a kernel, so that a job's death loses none of it.
struct Tally {
  int64_t triples = 0, cases_at_last_triple = 0;
  std::map<std::string, int64_t> skipped;
  std::vector<std::string> deferred;  // Ids.
  std::vector<std::pair<uint64_t, Outcome>> results;
};

class Campaign {
 public:
  Campaign(const RunPlan& plan, StandIn stand_in)
      : plan_(plan), stand_in_(std::move(stand_in)), stalls_(plan.kernels.size()), tallies_(plan.kernels.size()) {
    for (const Settings& settings : plan.kernels) {
      known_.push_back(KnownFindings::Of(settings));
      if (!plan.shrink) known_.back() = {};  // A rerun fails whenever its case does.
      inherited_.push_back({settings.kernel});
    }
    if (!plan.shrink || !Database::Exists(plan.database)) return;
    const Database database(plan.database, Database::kExisting, [this](double waited) { return WaitsForLock(waited); });
    for (size_t n = 0; n < plan.kernels.size(); ++n)
      inherited_[n] = Inherit(database, plan.kernels[n], plan.search, plan.feedback.Any());

    // Unless the database has their new lines, the run must find them first.
    stored_ = LoadFindings(database);
    std::erase_if(stored_, [](const Finding& finding) { return finding.code.empty(); });
    if (const auto advice = OnBareIds(); advice.complete && !advice.text.empty()) throw InputError(advice.text);
  }

  ~Campaign() {
    for (const pid_t pid : LivingJobs()) {
      kill(pid, SIGKILL);
      waitpid(pid, nullptr, 0);
    }
    KillStrays();
  }

  Summary Run(const std::function<void(const Summary&)>& progress) {
    OwnDescendants();
    for (int index = 0; index < plan_.jobs; ++index) {
      JobShare share{.index = index, .seed = SubKey(plan_.seed, index), .stalls = stalls_.counters()};
      if (plan_.runs) share.runs = (*plan_.runs + plan_.jobs - 1 - index) / plan_.jobs;
      Start(share);
    }
    for (double next_progress = 0; Step();) {
      if (!writer_ || Now() < next_progress) continue;
      next_progress = Now() + kProgressSeconds;
      Summarize();
      Save([&] { writer_->FlushIfDue(); });
      progress(summary_);
    }
    if (!writer_ && summary_.error.empty()) throw Interrupted();
    if (!writer_) summary_.error_is_ours ? throw InternalError(summary_.error) : throw InputError(summary_.error);
    Summarize();
    SaveLast();
    summary_.sampling = writer_->sampling();
    if (summary_.error.empty()) summary_.error = OnBareIds().text;
    return summary_;
  }

 private:
  KnownFindings::Advice OnBareIds() const {
    std::vector<Finding> findings;
    for (const KernelReport& kernel : summary_.kernels)
      std::ranges::copy(kernel.findings, std::back_inserter(findings));
    std::ranges::copy(stored_, std::back_inserter(findings));
    for (const KnownFindings& known : known_) {
      if (KnownFindings::Advice advice = known.OnBareIds(findings); !advice.text.empty()) return advice;
    }
    return {};
  }

  void Start(const JobShare& share) {
    RunningJob& job = jobs_.emplace_back(RunningJob{share, Channel(plan_.jobs)});
    if ((job.pid = ForkBoundChild()) == 0) {
      job.channel.BecomeWriter();
      if (stand_in_) stand_in_(share, job.channel);
      Job(plan_, inherited_, known_, share, job.channel).Run();
    }
    job.channel.BecomeReader();
  }

  void Stop() {
    if (stop_time_) return;
    stop_time_ = Now();
    for (const pid_t pid : LivingJobs()) kill(pid, SIGTERM);
  }

  void Fail(const std::string& error, bool ours) {
    if (summary_.error.empty()) {
      summary_.error = error;
      summary_.error_is_ours = ours;
    }
    Stop();
  }

  void NoticeSignal() {
    if (!WasInterrupted() || signal_time_) return;
    signal_time_ = Now();
    summary_.interrupted = true;
    summary_.signal = InterruptingSignal();
    Stop();
  }

  bool WaitsForLock(double waited) {
    NoticeSignal();
    return waited < (waits_briefly_ ? kBriefLockSeconds : lock_seconds_) && !IsOutOfTime();
  }

  bool IsOutOfTime() const { return signal_time_ && Now() > *signal_time_ + kLastSaveSeconds; }

  // Under a lock the results wait in memory. Once the database has failed, the run only winds down and reports.
  void Save(const std::function<void()>& write) {
    if (unsaved_) return;
    try {
      write();
      locked_since_.reset();
    } catch (const DatabaseLocked& error) {
      locked_since_ = locked_since_.value_or(Now());
      if (Now() > *locked_since_ + lock_seconds_ || IsOutOfTime()) GiveUpSaving(error);
    } catch (const DatabaseError& error) {
      GiveUpSaving(error);
    }
    summary_.locked = locked_since_ && Now() > *locked_since_ + 1;
  }

  void GiveUpSaving(const DatabaseError& error) {
    unsaved_ = true;
    Fail(fmt::format("{}; the latest results were not saved", error.what()), false);
  }

  void SaveLast() {
    do {
      Save([&] {
        writer_->Flush(!summary_.error.empty() ? "failed" : summary_.interrupted ? "interrupted" : "finished");
      });
    } while (locked_since_ && !unsaved_);
    try {
      if (unsaved_) writer_->Abandon();
    } catch (const DatabaseError&) {  // The summary has the first error, which is the cause.
      summary_.findings_saved = false;
    }
  }

  // Returns whether any job still runs.
  bool Step() {
    NoticeSignal();
    relay_.SuspendIfAsked(LivingJobs());
    const bool has_room = !writer_ || stop_time_ || writer_->unsaved_rows() < kMaxUnsavedRows;
    size_t received = 0;
    std::vector<const Channel*> waiting;
    for (RunningJob& job : jobs_) {
      if (job.pid < 0) continue;
      if (stop_time_ && Now() > *stop_time_ + kStopSeconds) kill(job.pid, SIGKILL);
      int status = 0;
      const bool ended = waitpid(job.pid, &status, WNOHANG) == job.pid, asked = job.channel.TakeSaveRequest();
      const auto handle = [&](Message type, std::string_view text) { Handle(job, type, text); };
      if (has_room || ended || asked) received += job.channel.Receive(handle);
      if (writer_ && writer_->IsFull() && !locked_since_) Save([&] { writer_->Flush(); });
      while (ended && job.channel.Receive(handle) > 0) {
      }
      if (asked) waiting.push_back(&job.channel);
      if (ended) Ended(job, status);
    }
    if (!waiting.empty() && writer_) {
      Summarize();
      Save([&] { writer_->Flush(); });
    }
    for (const Channel* channel : waiting) channel->Release();
    if (LivingJobs().empty()) return false;
    if (received < (1 << 18)) Sleep();
    return true;
  }

  // Waiting on the wakeups, and not on the pipes, lets a job write many results without waking anyone.
  void Sleep() const {
    std::vector<pollfd> wakeups;
    for (const RunningJob& job : jobs_)
      if (job.pid > 0) wakeups.push_back({job.channel.wakeup(), POLLIN});
    poll(wakeups.data(), wakeups.size(), kSleepMs);
    // A job closes its wakeup a little before it can be reaped.
    if (std::ranges::any_of(wakeups, [](const pollfd& wakeup) { return (wakeup.revents & POLLHUP) != 0; })) usleep(500);
  }

  std::vector<pid_t> LivingJobs() const {
    std::vector<pid_t> pids;
    for (const RunningJob& job : jobs_) {
      if (job.pid > 0) pids.push_back(job.pid);
    }
    return pids;
  }

  void Ended(RunningJob& job, int status) {
    job.pid = -1;
    KillStrays(LivingJobs());
    if (stop_time_ || status == 0) return;
    if (const int code = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
        code == kJobInterrupted || code == kJobFoundFirst) {
      summary_.interrupted = code == kJobInterrupted;
      return Stop();
    }
    const bool killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    if (!killed || std::ssize(jobs_) >= plan_.jobs + kMaxReplacements) {
      return Fail(fmt::format("a job ended with {}{}", DescribeExit(status), killed ? "; memory may have run out" : ""),
                  true);
    }
    JobShare share = job.share;
    share.seed = SubKey(plan_.seed, std::ssize(jobs_));
    share.retried |= job.has_logged;
    if (share.runs) *share.runs -= job.drawn;
    if (plan_.seconds && writer_) share.deadline = start_ + *plan_.seconds;
    for (KernelReport& report : job.reports) report.notes.emplace_back("a job was killed, and another took its place");
    stale_ = true;
    Start(share);
  }

  void Handle(RunningJob& job, Message type, std::string_view text) {
    if (type == Message::kInputError || type == Message::kInternalError)
      return Fail(std::string(text), type == Message::kInternalError);
    if (type == Message::kReports) {
      job.reports = DecodeReports(text);
      stale_ = true;
      if (!writer_ && summary_.error.empty()) Begin(job.reports);
      return;
    }
    ResultHeader header{};
    if (!TakeBytes(text, header) || !writer_) return;
    job.drawn = header.drawn;
    job.has_logged = true;
    job.share.replayed = std::max(job.share.replayed, header.replayed);
    Tally& tally = tallies_[header.kernel];
    if (type == Message::kSkipped || type == Message::kDeferred) {
      ++tally.skipped[std::string(text)];
      writer_->AddSkipped(header.kernel);
    }
    if (type == Message::kDeferred) {
      tally.deferred.push_back(IdText(header.plain.id));
      stale_ = true;
    }
    if (type == Message::kPinned && !plan_.shrink) tally.results.emplace_back(header.plain.id, header.outcome);
    if (type == Message::kFuzzed) writer_->AddFuzzed(header.kernel, header.plain, text, header.outcome);
    if (type == Message::kPinned)
      writer_->AddPinned(header.kernel, plan_.pinned[(header.replayed - 1) / plan_.kernels.size()], header.outcome);
    if (type == Message::kCorpus) writer_->AddToCorpus(header.kernel, std::string(text));
  }

  void Begin(const std::vector<KernelReport>& reports) {
    std::vector<EntryInfo> entries;
    for (const KernelReport& report : reports) entries.push_back(report.entry);
    const std::optional<int64_t> seed = plan_.search ? std::optional(plan_.seed) : std::nullopt;
    const RunInfo info{plan_.command, seed, plan_.jobs, MachineKind(), std::string(ProgramVersion()), plan_.room};
    database_.emplace(
        plan_.database, Database::kCreate, [this](double waited) { return WaitsForLock(waited); },
        plan_.jobs >= kJobsForLargePages && !plan_.room.max_file_bytes && !plan_.room.shipped_bytes ? kLargePage
                                                                                                    : kSmallPage);
    writer_.emplace(*database_, info, entries);
    if (!plan_.pinned.empty()) writer_->SetSuite(plan_.pinned);
    waits_briefly_ = true;
    summary_.run = writer_->id();
    start_ = Now();
  }

  void TrackCombinations(size_t kernel) {
    KernelReport& report = summary_.kernels[kernel];
    const Coverage& coverage = *report.covered.coverage;
    const std::string key = CombinationsKey(report.entry);
    Tally& tally = tallies_[kernel];
    const int64_t cases = writer_->totals(kernel).Cases();
    if (const int64_t triples = coverage.Triples().met; std::exchange(tally.triples, triples) < triples) {
      tally.cases_at_last_triple = cases;
      writer_->AddCombinations(kernel, key, coverage.met.Bits());
    }
    report.covered.is_rising = cases < 2 * tally.cases_at_last_triple + kLeastBarrenCases;
  }

  void AddUpReports() {
    summary_.kernels.clear();
    for (const RunningJob& job : jobs_) {
      for (size_t n = 0; n < job.reports.size(); ++n) {
        if (summary_.kernels.size() == n) {
          summary_.kernels.push_back(job.reports[n]);
        } else {
          summary_.kernels[n].Add(job.reports[n]);
        }
      }
    }
    std::vector<Finding> findings;
    for (size_t n = 0; n < summary_.kernels.size(); ++n) {
      KernelReport& report = summary_.kernels[n];
      report.notes.insert(report.notes.end(), inherited_[n].notes.begin(), inherited_[n].notes.end());
      for (const Finding& finding : report.findings) {
        std::erase(report.fixed, finding.id);
        findings.push_back(finding);
      }
      if (report.covered.coverage) TrackCombinations(n);
      json covered = CoveredJson(report.covered);
      for (const Refusal& refusal : report.refusals)
        covered["refusals"].push_back({{"message", refusal.message}, {"count", refusal.count}});
      if (!tallies_[n].deferred.empty()) covered["deferred"] = tallies_[n].deferred;
      if (report.rejected > 0) covered["rejected"] = report.rejected;
      if (report.unjudged > 0) covered["unjudged"] = report.unjudged;
      writer_->SetCovered(n, DumpJson(covered));
      for (const std::string& id : report.fixed) writer_->MarkFixed(id);
    }
    if (plan_.shrink) writer_->SetFindings(std::move(findings));
  }

  void Summarize() {
    if (std::exchange(stale_, false)) AddUpReports();
    for (size_t n = 0; n < summary_.kernels.size(); ++n) {
      KernelReport& report = summary_.kernels[n];
      report.totals = writer_->totals(n);
      report.skipped = tallies_[n].skipped;
      report.results = tallies_[n].results;
    }
    summary_.seconds = Now() - start_;
    summary_.sampling = writer_->sampling();
    writer_->SetProgress(Progress());
  }

  double Progress() const {
    double drawn = 0;
    for (const RunningJob& job : jobs_) drawn += static_cast<double>(job.drawn);
    return std::min(1.0, std::max(plan_.seconds ? summary_.seconds / *plan_.seconds : 0,
                                  plan_.runs ? drawn / static_cast<double>(*plan_.runs) : 0));
  }

  const RunPlan& plan_;
  StandIn stand_in_;
  std::vector<KnownFindings> known_;
  std::vector<Inheritance> inherited_;
  std::vector<Finding> stored_;
  SharedCounters stalls_;
  std::vector<Tally> tallies_;
  std::list<RunningJob> jobs_;
  std::optional<Database> database_;
  std::optional<RunWriter> writer_;  // From when the first job has loaded the kernels.
  Summary summary_;
  SuspendRelay relay_;
  double start_ = 0;
  const double lock_seconds_ = LockSeconds();
  std::optional<double> stop_time_, signal_time_, locked_since_;
  bool stale_ = false, unsaved_ = false, waits_briefly_ = false;
};

// Only a worker can tell a GPU's memory, or where a plugin runs, so one is started to ask.
int JobsThatFit(const RunPlan& plan) {
  int jobs = plan.jobs, on_gpus = 0;
  for (const Settings& settings : plan.kernels) {
    const Target target = FindTarget(settings);
    const std::string& device = settings.device.empty() ? target.device : settings.device;
    if (jobs == 1 || device == "cpu") continue;
    if (const GpuMemory memory = Kernel(settings).gpu_memory(); memory.total > 0)
      jobs = std::min(jobs, memory.JobsThatFit(++on_gpus));
  }
  return jobs;
}

}  // namespace

int64_t Summary::Cases() const {
  int64_t cases = 0;
  for (const KernelReport& kernel : kernels) cases += kernel.totals.Cases();
  return cases;
}

Summary Supervise(const RunPlan& plan, const StandIn& stand_in, const std::function<void(const Summary&)>& progress) {
  return Campaign(plan, stand_in).Run(progress);
}

Summary RunCampaign(const RunPlan& plan, const std::function<void(const Summary&)>& progress) {
  try {
    RunPlan fitted = plan;
    if (plan.fits_jobs) fitted.jobs = JobsThatFit(plan);
    Summary summary = Supervise(fitted, nullptr, progress);
    if (fitted.jobs < plan.jobs) {
      summary.kernels.front().notes.push_back(fmt::format(
          "the GPU's free memory fits only --jobs {}, and not one for each of {} cores", fitted.jobs, plan.jobs));
    }
    return summary;
  } catch (const DatabaseLocked&) {
    if (WasInterrupted()) throw Interrupted();
    throw;
  }
}

}  // namespace attnfuzz
