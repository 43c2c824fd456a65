// Defines Search of campaign/job.h.
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <bitset>
#include <utility>

#include "base/words.h"
#include "campaign/job.h"
#include "campaign/lookahead.h"
#include "cases/recipe/case_text.h"
#include "harness/interrupt.h"
#include "harness/suites.h"
#include "search/planner.h"

extern "C" int LLVMFuzzerRunDriver(int* argc, char*** argv, int (*callback)(const uint8_t* data, size_t size));

namespace attnfuzz {
namespace {

constexpr size_t kMaxLine = 1 << 16, kKeptParents = 16;
constexpr int kMaxBarrenDraws = 10'000;
constexpr double kInheritedShare = 0.5, kInheritedWork = 5e6;

__attribute__((used, section("__libfuzzer_extra_counters"))) uint8_t counters[Feedback::kCounters];

class Searcher {
 public:
  explicit Searcher(Job& job) : job_(job), random_(job.random()) {
    std::vector<Case> deployed = ReadSuite("models");
    std::ranges::copy(ReadSuite("serving"), std::back_inserter(deployed));
    const Models models(deployed, job.index(), job.plan().jobs);
    for (const Inheritance& inherited : job.inherited())
      lanes_.push_back({Planner(job.plan().feedback, models), inherited.corpus});
  }

  // libFuzzer's pick becomes the parent of a later case, and it is handed the case whose turn it is.
  size_t Mutate(uint8_t* data, size_t size) {
    start_ = Now();
    parents_.emplace_back(data, data + size);
    if (parents_.size() > kKeptParents) parents_.pop_front();
    next_ = lookahead_.Front([this] { return Draw(); });
    if (next_ == nullptr) job_.Finish();
    std::ranges::copy(next_->line, data);
    return next_->line.size();
  }

  // libFuzzer keeps an input that sets a new counter, unless this returns -1.
  int Test() {
    if (next_ == nullptr) {  // libFuzzer's own first input. It must be kept, or there would be no parent to begin with.
      counters[0] = 1;
      return 0;
    }
    Drawn& drawn = *std::exchange(next_, nullptr);
    Subject& owner = *job_.subjects()[drawn.owner];
    Lane& lane = lanes_[drawn.owner];
    const double effort = owner.effort();
    bool sound = false, triaged = false, disturbed = false;
    job_.Fuzz(drawn.owner, drawn.trial, [&](size_t kernel, const Result& result) {
      triaged |= job_.subjects()[kernel]->Fails(result);
      disturbed |= result.IsCrashOrHang() || (result.verdict == Verdict::kMemory && !result.is_unwritten);
      if (result.verdict > Verdict::kUndecided) return;
      sound = true;
      if (!result.coverage.empty() && job_.plan().feedback.edges) lanes_[kernel].planner.SawEdges();
      job_.plan().feedback.Reward(earned_, kernel, drawn.trial.c(), result);
    });
    const double spent = std::max(owner.effort() - effort, owner.kernel().CallOverhead());
    // By Work alone, the sizes on which some kernel of the run is slow would take most of the night.
    const double taken = job_.plan().runs || triaged ? spent : (Now() - start_) * kWorkPerSecond;
    lane.planner.Spent(drawn.planned, taken, sound);
    lane.effort += (owner.pace().IsSlow() ? taken : spent) - drawn.planned.estimate;
    const bool is_news = TakeNews();
    if (is_news) job_.KeepInCorpus(drawn.owner, drawn.line);
    lookahead_.Pop(disturbed);
    return is_news ? 0 : -1;
  }

 private:
  // The search for one kernel.
  struct Lane {
    Planner planner;
    std::vector<std::string> inherited;  // The corpus of earlier runs, which joins libFuzzer's as it is run again.
    double effort = 0;
  };

  // libFuzzer is shown only a case that has earned a new counter. Weighing the others would take as long as a small
  // call.
  bool TakeNews() {
    const bool is_news = std::ranges::any_of(earned_, [&](uint16_t counter) { return !seen_[counter]; });
    for (size_t n = 0; is_news && n < earned_.size(); ++n) {
      seen_.set(earned_[n]);
      counters[earned_[n]] = 1;
    }
    earned_.clear();
    return is_news;
  }

  std::unique_ptr<Drawn> Draw() {
    for (int barren = 0; barren <= kMaxBarrenDraws; ++barren) {
      const size_t owner = std::ranges::min_element(lanes_, {}, &Lane::effort) - lanes_.begin();
      std::optional<Planned> next = Next(lanes_[owner], *job_.subjects()[owner]);
      std::string line = next ? CaseLine(next->c) : "";
      if (!next || line.size() > kMaxLine) continue;
      lanes_[owner].effort += next->estimate;
      return std::make_unique<Drawn>(owner, std::move(*next), std::move(line));
    }
    throw InputError("no more cases can be drawn within --only");
  }

  std::optional<Case> TakeParent() {
    const std::string parent = parents_.back();
    if (parents_.size() > 1) parents_.pop_back();
    return parent.starts_with('{') ? std::optional(ParseCase(parent)) : std::nullopt;
  }

  std::optional<Planned> Next(Lane& lane, Subject& subject) {
    const Generator& generator = subject.NextGenerator(random_);
    const Kernel& kernel = subject.kernel();
    if (!lane.inherited.empty() && !kernel.IsSlowToStart() && !subject.pace().IsSlow() &&
        random_.Chance(kInheritedShare)) {
      const Case c = ParseCase(lane.inherited.back());
      lane.inherited.pop_back();
      const bool fits = generator.domain().Contains(c) && c.params == WithParams({}, kernel.settings()).params;
      const std::optional<Case> next = fits ? c : generator.Mutate(c, random_, kInheritedWork);
      return next ? std::optional(Planned{.c = *next, .estimate = Work(*next)}) : std::nullopt;
    }
    std::optional<Planned> next =
        lane.planner.Next({.kernel = kernel,
                           .generator = generator,
                           .pace = subject.pace(),
                           .seconds_spent = job_.SecondsSpent(),
                           .seconds_left = job_.SecondsLeft(),
                           .parent = [&] { return TakeParent(); },
                           .missing = [&](double limit) { return subject.AimAtMissing(random_, limit); }},
                          random_);
    if (!next) return next;
    const bool tests_promise =
        kernel.invariants().any() && (subject.InvariantsFor(next->c) & kernel.invariants()).any();
    Pairing::Sharpen(next->c, tests_promise, generator.domain(), random_);
    return next;
  }

  Job& job_;
  Random& random_;
  std::vector<Lane> lanes_;
  std::vector<uint16_t> earned_;  // By the present case.
  std::bitset<Feedback::kCounters> seen_;
  Lookahead lookahead_{job_};
  std::deque<std::string> parents_;
  double start_ = 0;  // Of the work on the present case.
  Drawn* next_ = nullptr;
};

// libFuzzer's callbacks carry no context.
Job* job = nullptr;
Searcher* searcher = nullptr;

int TestOneInput(const uint8_t*, size_t) {
  int keep = 0;
  job->Guarded([&] { keep = searcher->Test(); });
  return keep;
}

}  // namespace

void Search(Job& running) {
  Searcher state(running);
  job = &running;
  searcher = &state;
  // The supervisor owns signals, time and memory. libFuzzer must neither watch them nor write files.
  std::vector<std::string> flags = Split(
      "attnfuzz -verbosity=0 -timeout=0 -rss_limit_mb=0 -malloc_limit_mb=0 -report_slow_units=1000000 -detect_leaks=0 "
      "-len_control=0 -mutate_depth=1 -cross_over=0 -reduce_inputs=0 -purge_allocator_interval=-1",
      " ");
  flags.push_back(fmt::format("-max_len={}", kMaxLine));
  flags.push_back(fmt::format("-seed={}", running.random().Between(1, INT32_MAX)));
  for (const char* signal : {"segv", "bus", "abrt", "ill", "fpe", "int", "term", "xfsz", "usr1", "usr2"}) {
    flags.push_back(fmt::format("-handle_{}=0", signal));
  }
  std::vector<char*> arguments;
  for (std::string& flag : flags) arguments.push_back(flag.data());
  arguments.push_back(nullptr);
  int count = static_cast<int>(flags.size());
  char** values = arguments.data();
  const FileDescriptor nowhere(open("/dev/null", O_WRONLY | O_CLOEXEC));
  dup2(nowhere.get(), STDERR_FILENO);  // It prints its banner whatever the verbosity.
  LLVMFuzzerRunDriver(&count, &values, TestOneInput);
  throw InternalError("libFuzzer stopped by itself");
}

}  // namespace attnfuzz

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t /*max_size*/, unsigned /*seed*/) {
  attnfuzz::job->Guarded([&] { size = attnfuzz::searcher->Mutate(data, size); });
  return size;
}
