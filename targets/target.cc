// The entry points of the standard libFuzzer targets. docs/sanitizers.md describes their use.
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "base/errors.h"
#include "cases/recipe/case_text.h"
#include "harness/trial.h"
#include "search/generator.h"
#include "search/shares.h"

const char* TargetForms();  // In forms.cc, which is compiled for each program.

namespace attnfuzz {
namespace {

constexpr double kFreshChance = 0.3;
constexpr double kMaxWork = 1e8;  // A sanitized kernel is many times slower than those of a campaign.
constexpr Tier kTiers[] = {{2e5, 0.3}, {3e6, 0.35}, {kMaxWork, 0.35}};
constexpr double kCallEffort = 3e5;   // What a case costs beyond its Work.
constexpr int kMutationAttempts = 8;  // At a line that fits libFuzzer's -max_len.
constexpr int kSkipInput = -1;        // Keeps an input out of the corpus.

// exit() would make libFuzzer write a crash file.
[[noreturn]] void RefuseToRun(std::string_view reason) {
  fmt::print(stderr, "attnfuzz: {}\n", reason);
  std::_Exit(2);
}

Settings SettingsFromEnvironment() {
  SettingTexts texts;
  const auto read = [&](const char* setting, const char* variable) {
    if (const std::string value = EnvironmentOr(variable, ""); !value.empty()) texts[setting] = {value};
  };
  read("only", "ATTNFUZZ_ONLY");
  read("allow", "ATTNFUZZ_ALLOW");
  read("param", "ATTNFUZZ_PARAM");
  return Settings::Parse(EnvironmentOr("ATTNFUZZ_KERNEL", "cpu.flash"), texts);
}

std::optional<Case> CaseOf(const uint8_t* data, size_t size) {
  try {
    return ParseCase({reinterpret_cast<const char*>(data), size});
  } catch (const InputError&) {
    return std::nullopt;  // A corpus may hold any file.
  }
}

class Fuzzer {
 public:
  Fuzzer()
      : kernel_(SettingsFromEnvironment()),
        wanted_(Domain::Parse(fmt::format("form={}", TargetForms())) & kernel_.settings().only),
        generator_(kernel_.descriptor().domain & wanted_, kernel_.settings().params) {
    if (Random random(0); !generator_.Draw(random, kMaxWork))
      throw InputError("{} takes no case with {}", kernel_.name(), wanted_.Text());
  }
  Fuzzer(const Fuzzer&) = delete;

  // libFuzzer's own count includes the inputs that proved nothing.
  ~Fuzzer() {
    fmt::print(stderr, "attnfuzz: {}: {} passed, {} undecided, {} refused, {} skipped\n", kernel_.name(),
               Count(Verdict::kPass), Count(Verdict::kUndecided), Count(Verdict::kRefused), skipped_);
    if (Count(Verdict::kPass) > 0 || Count(Verdict::kUndecided) + Count(Verdict::kRefused) + skipped_ == 0) return;
    fmt::print(stderr, "attnfuzz: nothing was decided\n");
    std::_Exit(2);
  }

  int Test(const uint8_t* data, size_t size) {
    const std::optional<Case> c = CaseOf(data, size);
    std::optional<Result> result;
    if (c && wanted_.Contains(*c)) result = Run(*c);
    if (!result) {
      skipped_ += size > 1 ? 1 : 0;  // libFuzzer itself starts with an empty input and a newline.
      return kSkipInput;
    }
    ++Count(result->verdict);
    return 0;
  }

  size_t Mutate(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
    Random random(seed);
    const std::optional<Case> parent = CaseOf(data, size);
    const Tier& tier = sizes_.Next();
    const double limit = tier.limit;
    for (int attempt = 0; attempt < kMutationAttempts; ++attempt) {
      const bool fresh = !parent || random.Chance(kFreshChance);
      const std::optional<Case> c = fresh ? generator_.Draw(random, limit) : generator_.Mutate(*parent, random, limit);
      const std::string line = c ? CaseLine(*c) + '\n' : "";
      if (line.empty() || line.size() > max_size) continue;
      sizes_.Spend(tier, Work(*c) + kCallEffort);
      return std::ranges::copy(line, data).out - data;
    }
    return size;
  }

 private:
  int64_t& Count(Verdict verdict) { return counts_[static_cast<int>(verdict)]; }

  // Aborts on a failure, at which libFuzzer saves the input.
  std::optional<Result> Run(const Case& c) {
    Trial trial(c);
    std::optional<Result> result = trial.Run(kernel_, {}, kernel_.invariants());
    if (!result || !IsFailure(result->verdict)) return result;
    trial.Confirm(kernel_, *result);
    fmt::print(stderr, "attnfuzz: FAIL {}  {}\n  case   {}\n  worst  {}\n", kernel_.name(), Name(result->verdict),
               CaseLine(c), result->Detail());
    std::abort();
  }

  Kernel kernel_;
  Domain wanted_;
  Generator generator_;
  Shares sizes_{kTiers};
  int64_t counts_[kVerdictCount] = {}, skipped_ = 0;
};

// Made at the first input and not in LLVMFuzzerInitialize. libFuzzer refuses to start if some instrumented module has
// no table of its addresses, which a plugin built for the worker's coverage lacks.
Fuzzer& TheFuzzer() {
  try {
    static Fuzzer fuzzer;
    return fuzzer;
  } catch (const InputError& error) {
    RefuseToRun(error.what());
  }
}

}  // namespace
}  // namespace attnfuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return attnfuzz::TheFuzzer().Test(data, size);
}

// This definition also keeps the linker from taking campaign/libfuzzer_driver.cc, which has its own.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  return attnfuzz::TheFuzzer().Mutate(data, size, max_size, seed);
}
