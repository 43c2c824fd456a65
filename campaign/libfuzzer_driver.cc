// Defines Search of campaign/job.h.
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <unordered_map>
#include <utility>

#include "base/words.h"
#include "campaign/job.h"
#include "cases/recipe/case_text.h"
#include "harness/interrupt.h"

extern "C" int LLVMFuzzerRunDriver(int* argc, char*** argv, int (*callback)(const uint8_t* data, size_t size));

namespace attnfuzz {
namespace {

constexpr size_t kCounters = 1 << 15, kMaxLine = 1 << 16, kFrontier = 15;
constexpr int kCasesPerCompiledShape = 128, kMaxBarrenDraws = 10'000;
// Fresh draws find the shallow faults soonest, so mutation takes its share only over this many cases.
constexpr double kMutationShare = 0.5, kWarmUpCases = 2000;
constexpr double kMaxCompiledWork = 1e8, kMaxExactWork = 2e6;
constexpr double kWorkPerSecond = 1e10, kSlowSeconds = 0.1, kSlowFactor = 50;

__attribute__((used, section("__libfuzzer_extra_counters"))) uint8_t counters[kCounters];

class Searcher {
 public:
  explicit Searcher(Job& job) : job_(job), random_(job.random()), lanes_(job.subjects().size()) {
    for (size_t kernel = 0; kernel < lanes_.size(); ++kernel) lanes_[kernel].inherited = job.inherited()[kernel].corpus;
  }

  size_t Mutate(uint8_t* data, size_t size) {
    if (job_.IsDone()) job_.Finish();
    const std::string parent(data, data + size);
    for (int barren = 0; !(next_ = Next(parent)) || (line_ = CaseLine(*next_)).size() > kMaxLine; ++barren) {
      if (barren == kMaxBarrenDraws) throw InputError("no more cases can be drawn within --only");
    }
    std::ranges::copy(line_, data);
    return line_.size();
  }

  // libFuzzer keeps an input that sets a new counter, unless this returns -1.
  int Test() {
    if (!next_) {  // libFuzzer's own first input. It must be kept, or there would be no parent to begin with.
      counters[0] = 1;
      return 0;
    }
    Trial trial(*std::exchange(next_, std::nullopt));
    Subject& owner = *job_.subjects()[owner_];
    const double effort = owner.effort();
    double seconds = 0;
    bool sound = false;
    const double start = Now();
    const bool triaged = job_.Fuzz(owner_, trial, [&](size_t kernel, const Result& result) {
      sound = true;
      if (kernel == owner_) seconds = 1e-9 * static_cast<double>(result.ns);
      job_.plan().feedback.Reward(counters, kernel, trial.c(), result);
    });
    Lane& lane = lanes_[owner_];
    double spent = std::max(owner.effort() - effort, owner.kernel().CallOverhead());
    // A kernel written as Python loops may need minutes for one large case. A run that must repeat cannot heed that.
    if (!job_.plan().runs && seconds > kSlowSeconds && seconds * kWorkPerSecond > kSlowFactor * spent) {
      lane.sizes.SlowDown(seconds * kWorkPerSecond / spent);
      spent = seconds * kWorkPerSecond;
      owner.Note("it is slow for the size of its cases, so large ones are drawn less often");
    }
    // By Work alone, the sizes on which some kernel of the run is slow would take most of the night.
    lane.sizes.Spend(job_.plan().runs || triaged ? spent : (Now() - start) * kWorkPerSecond);
    lane.effort += spent;
    ++lane.cases;
    if (!sound && lane.reuses == kCasesPerCompiledShape) lane.reuses = 0;  // This shape is refused, or fails already.
    const bool new_feature = sound && TakeNews(0, kCounters / 2),
               new_path = sound && TakeNews(kCounters / 2, kCounters);
    if (new_feature || new_path) {
      job_.KeepInCorpus(owner_, line_);
      parents_.emplace(line_, trial.c());
    }
    if (new_path) lane.frontier.push_front(trial.c());
    if (lane.frontier.size() > kFrontier) lane.frontier.pop_back();
    return sound ? 0 : -1;
  }

 private:
  // The search for one kernel.
  struct Lane {
    SizeShares sizes;
    double effort = 0, cases = 0;
    std::vector<std::string> inherited;
    // The latest cases to take a new path, the newest first. The next branch most likely lies behind one of them.
    std::deque<Case> frontier;
    Case shape;  // The last one drawn for a kernel that compiles, and how many more times to use it.
    int reuses = 0;
  };

  bool TakeNews(size_t begin, size_t end) {
    uint64_t news = 0;
    for (size_t n = begin; n < end; n += sizeof(uint64_t)) {
      uint64_t now = 0;
      std::memcpy(&now, counters + n, sizeof now);
      news |= now & ~seen_[n / sizeof now];
      seen_[n / sizeof now] |= now;
    }
    return news != 0;
  }

  std::optional<Case> Next(const std::string& parent) {
    owner_ = std::ranges::min_element(lanes_, {}, &Lane::effort) - lanes_.begin();
    Lane& lane = lanes_[owner_];
    Subject& subject = *job_.subjects()[owner_];
    const Generator& generator = subject.NextGenerator(random_);
    if (lane.reuses > 0) {
      --lane.reuses;
      return generator.Revalue(lane.shape, random_);
    }

    const bool compiles = subject.kernel().compiles();
    double limit = lane.sizes.NextLimit();
    if (compiles) limit = std::min(10 * limit, kMaxCompiledWork);  // Beside a compilation, a small case saves nothing.
    if (subject.kernel().settings().exact) limit = std::min(limit / 10, kMaxExactWork);
    const auto known = parents_.find(parent);
    std::optional<Case> c;
    if (!lane.inherited.empty() && !compiles && random_.Chance(kMutationShare)) {
      c = ParseCase(lane.inherited.back());
      lane.inherited.pop_back();
      if (!generator.domain().Contains(*c) || c->params != WithParams({}, subject.kernel().settings()).params)
        c = generator.Mutate(*c, random_, limit);
    } else if (known != parents_.end() && !compiles &&
               random_.Chance(kMutationShare * std::min(lane.cases / kWarmUpCases, 1.0))) {
      const bool at_frontier = !lane.frontier.empty() && random_.Chance(0.5);
      c = generator.Mutate(at_frontier ? lane.frontier[random_.LogUpTo(std::ssize(lane.frontier)) - 1] : known->second,
                           random_, limit);
    }
    if (!c) c = generator.Draw(random_, limit);
    if (c && compiles) {
      lane.shape = *c;
      lane.reuses = kCasesPerCompiledShape;
    }
    return c;
  }

  Job& job_;
  Random& random_;
  std::vector<Lane> lanes_;
  std::unordered_map<std::string, Case> parents_;  // libFuzzer's corpus, parsed.
  uint64_t seen_[kCounters / sizeof(uint64_t)] = {};
  size_t owner_ = 0;
  std::optional<Case> next_;
  std::string line_;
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
