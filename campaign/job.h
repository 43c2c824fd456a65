// One process of a run: it loads the kernels, replays its share of the pinned cases, and searches.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "campaign/channel.h"
#include "campaign/inheritance.h"
#include "campaign/plan.h"
#include "campaign/subject.h"
#include "triage/known.h"

namespace attnfuzz {

struct JobShare {
  int index = 0;
  uint64_t seed = 0;
  std::optional<int64_t> runs;
  std::optional<double> deadline;  // Given to a job that replaces a killed one. Any other sets it once it has loaded.
  bool retried = false;            // The job that it replaces had begun to log, and so to retry the open findings.
  // How far its pinned cases are done: past so many pairs of a case and a kernel, counting those of all the jobs.
  size_t replayed = 0;
  std::span<std::atomic<int64_t>> stalls;  // For each kernel, in memory that all the jobs share. See Subject.
};

// How a job ends, besides 0 for work done and the codes of its errors.
inline constexpr int kJobInterrupted = 10, kJobFoundFirst = 11;

// Between the reports of one job. Reading one takes the supervisor as long as logging a thousand results.
inline double ReportSeconds(const RunPlan& plan) { return std::max(1.0, plan.jobs / 8.0); }

class Job {
 public:
  Job(const RunPlan& plan, const std::vector<Inheritance>& inherited, const std::vector<KnownFindings>& known,
      const JobShare& share, Channel& channel)
      : plan_(plan), inherited_(inherited), known_(known), share_(share), channel_(channel), random_(share.seed) {}

  // Never returns, since libFuzzer's driver does not. Errors go down the channel.
  [[noreturn]] void Run();

  // For the search.
  const RunPlan& plan() const { return plan_; }
  int index() const { return share_.index; }
  const std::vector<Inheritance>& inherited() const { return inherited_; }
  std::vector<std::unique_ptr<Subject>>& subjects() { return subjects_; }
  Random& random() { return random_; }

  // Gives a drawn case to its own kernel and to every other that wants it. Each result is `seen` ahead of triage.
  void Fuzz(size_t owner, Trial& trial, const std::function<void(size_t, const Result&)>& seen);
  // Gives its call to those kernels ahead of that. False unless all took it.
  bool Queue(size_t owner, Trial& trial);

  void KeepInCorpus(size_t kernel, std::string_view line);
  bool MustStop() const;  // At once, and not only for want of time or runs.
  bool IsDone() const;
  int64_t RunsLeft() const { return share_.runs ? *share_.runs - drawn_ : INT64_MAX; }
  double SecondsSpent() const;
  double SecondsLeft() const;  // Infinite in a run that must repeat.

  // Runs `work`, and ends the process if it throws.
  void Guarded(const std::function<void()>& work);
  [[noreturn]] void Finish();

 private:
  void Load();
  void Retry(size_t kernel, const Finding& finding);
  void Replay(size_t index);
  void Log(size_t kernel, const Trial& trial, const Result& result, bool pinned);
  double Cutoff(Subject& subject, const Case& c) const;
  void Publish();
  void PublishFindings();
  void AskOthers(Finding& finding);
  [[noreturn]] void Exit(int code);

  const RunPlan& plan_;
  const std::vector<Inheritance>& inherited_;
  const std::vector<KnownFindings>& known_;
  JobShare share_;
  Channel& channel_;
  Random random_;
  std::vector<std::unique_ptr<Subject>> subjects_;
  bool loaded_ = false, found_ = false, was_cut_off_ = false;
  int64_t drawn_ = 0;
  double start_ = 0, next_report_ = 0, next_trim_ = 0;
};

// Runs libFuzzer over case lines until the job is done. It keeps the corpus and picks the parents; the mutator is ours.
[[noreturn]] void Search(Job& job);

}  // namespace attnfuzz
