#include "campaign/job.h"

#include <fmt/format.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>

#include "base/limits.h"
#include "base/machine.h"
#include "cases/recipe/case_text.h"
#include "cases/recipe/footprint.h"
#include "harness/answer.h"
#include "harness/entry.h"
#include "harness/interrupt.h"
#include "triage/retry.h"

namespace attnfuzz {
namespace {

constexpr double kTrimSeconds = 10;
constexpr double kGraceSeconds = 30;    // Past the deadline, to finish shrinking a failure.
constexpr double kOvertimeShare = 0.1;  // Of the time: how long past the deadline a slow call may last.
constexpr size_t kMaxOthers = 8;

}  // namespace

void Job::Run() {
  KeepFreedMemory();
  ShareCores(plan_.jobs);
  YieldOnWaking();
  OwnDescendants();
  TakeDescendantsAlong();
  Guarded([&] {
    Load();
    for (size_t kernel = 0; kernel < inherited_.size(); ++kernel)
      for (const Finding& finding : inherited_[kernel].open) Retry(kernel, finding);
    for (size_t n = share_.index; n < plan_.pinned.size(); n += plan_.jobs) Replay(n);
    if (plan_.search) Search(*this);
  });
  Finish();
}

void Job::Load() {
  TriageOptions options{.out_of_time = [this] { return share_.deadline && Now() > *share_.deadline + kGraceSeconds; },
                        .changed = [this] { PublishFindings(); },
                        .ask_others = [this](Finding& finding) { AskOthers(finding); }};
  options.max_effort *= plan_.effort;
  if (plan_.seconds && !plan_.runs) options.max_seconds = plan_.effort * std::max(kGraceSeconds, *plan_.seconds / 6);
  const auto is_late = [this] { return share_.deadline && Now() > *share_.deadline; };
  for (size_t kernel = 0; kernel < plan_.kernels.size(); ++kernel) {
    options.id_name = inherited_[kernel].id_name;
    options.known = known_[kernel];
    subjects_.push_back(std::make_unique<Subject>(plan_.kernels[kernel], options, share_.stalls[kernel], is_late));
    subjects_.back()->Inherit(inherited_[kernel].combinations);
    if (plan_.search) subjects_.back()->CheckSearchable(random_);
  }
  int threads = 1;
  for (const Settings& settings : plan_.kernels) threads += settings.threads;
  for (const auto& subject : subjects_) subject->kernel().SetSpareCore(plan_.jobs * threads <= UsableCores());
  loaded_ = true;
  Publish();
  channel_.AwaitSaved();  // The run may have to wait for the database.
  start_ = Now();
  if (plan_.seconds && !share_.deadline) share_.deadline = start_ + *plan_.seconds;
}

void Job::Publish() {
  std::vector<KernelReport> reports;
  found_ = false;
  for (size_t kernel = 0; kernel < subjects_.size(); ++kernel) {
    for (const Finding& finding : reports.emplace_back(subjects_[kernel]->Report(plan_.search)).findings)
      found_ |= FailsRun(finding, plan_.kernels[kernel]);
  }
  channel_.Send(Message::kReports, EncodeReports(reports));
  next_report_ = Now() + ReportSeconds(plan_);
}

// Shrinking goes on only once the finding is safe from whatever becomes of the run.
void Job::PublishFindings() {
  Publish();
  if (plan_.shrink) channel_.AwaitSaved();
}

void Job::AskOthers(Finding& finding) {
  if (finding.invariant) return;  // To pass its case says nothing of their bits.
  Case bare = finding.c;
  bare.params.clear();
  for (Case& earlier : bare.before) earlier.params.clear();
  Trial trial(bare);
  for (size_t n = 0; n < subjects_.size() && finding.others.size() < kMaxOthers; ++n) {
    Subject& other = *subjects_[n];
    if (other.kernel().name() == finding.kernel || other.triage().Avoids(bare)) continue;
    const std::optional<Result> result = trial.Run(other.kernel(), {.patience = Patience::kShort});
    if (result && result->verdict <= Verdict::kUndecided) finding.others.push_back(other.kernel().name());
  }
}

void Job::Log(size_t kernel, const Trial& trial, const Result& result, bool pinned) {
  const CaseRow row = CaseRow::Of(pinned ? trial.c() : result.CaseOf(trial.c()));
  const ResultHeader header{kernel, drawn_, row.plain, OutcomeOf(result), share_.replayed};
  channel_.Send(pinned ? Message::kPinned : Message::kFuzzed, header, row.members);
  const double now = Now();
  if (now > next_report_) Publish();
  if (now > next_trim_) {
    malloc_trim(0);  // Or the heap would stay at the size of the largest case so far.
    next_trim_ = now + kTrimSeconds;
  }
}

void Job::KeepInCorpus(size_t kernel, std::string_view line) {
  channel_.Send(Message::kCorpus, {kernel, drawn_}, line);
}

void Job::Retry(size_t kernel, const Finding& finding) {
  Subject& subject = *subjects_[kernel];
  const auto stays_open = [&](std::string_view why) {
    subject.Note(fmt::format("finding {} stays open: {}", finding.id, why));
  };
  if (!subject.kernel().settings().only.Contains(finding.c) || !IsRunnable(finding.c)) return;
  Trial trial(finding.c);
  if (const auto objection = trial.Objection(subject.kernel()))
    return stays_open("the kernel no longer takes its case, as " + *objection);

  // Only the first job logs it, but each must know it. It counts as a drawn case, so that --runs stays exact.
  const bool logs = share_.index == 0 && !share_.retried && plan_.search && !IsDone();
  if (!finding.c.before.empty()) subject.kernel().Restart();
  const Invariants invariants = Only(finding.invariant) & subject.kernel().invariants();
  Result result = subject.Run(trial, invariants, random_, false);
  for (int n = 0; finding.reruns > 0 && n < kFlakyTries && !subject.Fails(result); ++n)
    result = trial.Run(subject.kernel(), {}, invariants).value();
  drawn_ += logs;
  if (logs) Log(kernel, trial, result, false);

  if (subject.Fails(result)) {
    subject.MarkFailure(Now() - start_, drawn_);
    if (!subject.triage().Adopt(finding, trial, result, logs ? 1 : 0)) subject.triage().Report(trial, result, false);
  } else if (result.verdict == Verdict::kRefused) {
    stays_open("its case is refused: " + result.message);
  } else if (share_.index == 0) {
    const std::optional<std::string> why = WhyStillOpen(finding, subject.kernel(), subject.entry());
    why ? stays_open(*why) : subject.MarkFixed(finding.id);
  }
}

void Job::Replay(size_t index) {
  const Case& c = plan_.pinned[index];
  Trial trial(c);
  for (size_t kernel = 0; kernel < subjects_.size(); ++kernel) {
    const size_t pair = index * subjects_.size() + kernel;
    if (pair < share_.replayed) continue;
    share_.replayed = pair + 1;
    Subject& subject = *subjects_[kernel];
    const ResultHeader header{.kernel = kernel, .drawn = drawn_, .plain = {CaseId(c)}, .replayed = share_.replayed};
    if (const auto objection = trial.Objection(subject.kernel())) {
      channel_.Send(Message::kSkipped, header, *objection);
      continue;
    }
    if (share_.deadline && Now() > *share_.deadline - *plan_.seconds / 2) {
      channel_.Send(Message::kDeferred, header, "the second half of the time is for the search");
      continue;
    }
    if (!c.before.empty() || !plan_.shrink) subject.kernel().Restart();  // As when a finding was confirmed.
    const Invariants invariants = subject.kernel().invariants() & plan_.invariants;
    Result result = subject.Run(trial, invariants, random_, false);
    for (int n = 1; n < plan_.tries && !subject.Fails(result); ++n)
      result = trial.Run(subject.kernel(), {}, invariants).value();
    Log(kernel, trial, result, true);
    if (!subject.Fails(result)) continue;
    subject.MarkFailure(Now() - start_, drawn_);
    plan_.shrink ? subject.triage().Report(trial, result, true) : subject.triage().ReportUnshrunk(trial, result);
  }
}

// A call that should have been quick is left to run, since it is likely to be a hang.
double Job::Cutoff(Subject& subject, const Case& c) const {
  if (!share_.deadline) return kInfinity;
  const Pace& pace = subject.pace();
  const bool may_be_long = pace.IsSlow() || subject.kernel().IsSlowToStart() ||
                           pace.Cost(c) * pace.SecondsPerCost() > kOvertimeShare * kOvertimeShare * *plan_.seconds;
  return may_be_long ? *share_.deadline + kOvertimeShare * *plan_.seconds : kInfinity;
}

double Job::SecondsSpent() const { return Now() - start_; }
double Job::SecondsLeft() const { return share_.deadline && !plan_.runs ? *share_.deadline - Now() : kInfinity; }

bool Job::Queue(size_t owner, Trial& trial) {
  if (trial.Objection(subjects_[owner]->kernel())) return true;
  for (size_t kernel = 0; kernel < subjects_.size(); ++kernel) {
    Subject& subject = *subjects_[kernel];
    if ((kernel == owner || subject.Wants(trial)) && !trial.Queue(subject.kernel())) return false;
  }
  return true;
}

void Job::Fuzz(size_t owner, Trial& trial, const std::function<void(size_t, const Result&)>& seen) {
  if (trial.Objection(subjects_[owner]->kernel())) return;
  ++drawn_;
  for (size_t kernel = 0; kernel < subjects_.size(); ++kernel) {
    Subject& subject = *subjects_[kernel];
    if (kernel != owner && !subject.Wants(trial)) continue;
    Result result;
    try {
      result = subject.Run(trial, subject.InvariantsFor(trial.c()), random_, true, Cutoff(subject, trial.c()));
    } catch (const CutOff&) {
      subject.Note("the time ran out during a call, which was not judged: " + Describe(trial.c()));
      was_cut_off_ = true;  // Its worker has gone, with the calls that were queued behind it.
      break;
    }
    Log(kernel, trial, result, false);
    if (!plan_.runs && !result.outputs.empty()) {  // A run that must repeat cannot heed the clock.
      subject.pace().Add(trial.c(), trial.work() + subject.kernel().CallOverhead(),
                         1e-9 * static_cast<double>(result.ns));
      if (subject.pace().IsSlow()) subject.Note("it is slow for the size of its cases, so small ones come first");
    }
    seen(kernel, result);
    if (!subject.Fails(result)) continue;
    subject.MarkFailure(Now() - start_, drawn_);
    subject.triage().Report(trial, result, false);
  }
}

bool Job::MustStop() const { return WasInterrupted() || was_cut_off_ || (plan_.first && found_); }

bool Job::IsDone() const { return MustStop() || RunsLeft() <= 0 || (share_.deadline && Now() >= *share_.deadline); }

void Job::Guarded(const std::function<void()>& work) {
  try {
    work();
  } catch (const Interrupted&) {
    Exit(kJobInterrupted);
  } catch (const InputError& error) {
    channel_.Send(Message::kInputError, error.what());
    Exit(2);
  } catch (const std::bad_alloc&) {
    channel_.Send(Message::kInputError, OutOfMemoryText());
    Exit(2);
  } catch (const std::exception& error) {
    channel_.Send(Message::kInternalError, error.what());
    Exit(3);
  }
}

void Job::Finish() {
  Guarded([&] {
    for (const auto& subject : subjects_) subject->triage().Finish();
  });
  Exit(WasInterrupted() ? kJobInterrupted : plan_.first && found_ ? kJobFoundFirst : 0);
}

void Job::Exit(int code) {
  if (loaded_) Publish();
  subjects_.clear();
  _exit(code);  // Not exit, at which libFuzzer would report a crash.
}

}  // namespace attnfuzz
