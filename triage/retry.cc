#include "triage/retry.h"

#include <fmt/format.h>

#include <cmath>

#include "base/errors.h"

namespace attnfuzz {
namespace {

// The present settings, with the finding's own for all that bears on the call or the verdict. Empty if they agree.
std::optional<Settings> OwnSettings(const Finding& finding, const Settings& present) {
  SettingTexts own = Settings::ParseStored(finding.settings), texts = Settings::ParseStored(present.Stored());
  bool differ = false;
  for (const char* name : {"allow", "invariant", "empty-rows", "padded-rows", "max-rms", "track-only", "all-rows",
                           "timeout", "param", "layout", "device", "threads"}) {
    differ |= texts[name] != own[name];
    texts[name] = own[name];
  }
  return differ ? std::optional(Settings::Parse(present.kernel, texts)) : std::nullopt;
}

std::optional<std::string> WhyNotPassing(const Finding& finding, Kernel& kernel) {
  kernel.Restart();
  Trial trial(finding.c);
  for (int64_t n = 0; n < TriesFor(finding); ++n) {
    const std::optional<Result> result = trial.Run(kernel, {.patience = Patience::kLong}, Only(finding.invariant));
    if (!result) return "its case is outside the kernel's domain";
    if (!Clears(finding.kind, result->verdict, result->figures))
      return fmt::format("under its own settings, the verdict on its case is {}", Name(result->verdict));
  }
  return std::nullopt;
}

}  // namespace

bool Clears(Verdict kind, Verdict verdict, const Figures& figures) {
  const bool has_decided_rows = !std::isnan(figures[kOut].rms);
  return verdict == Verdict::kPass || (verdict == Verdict::kUndecided && (!IsBeyondBudget(kind) || has_decided_rows));
}

std::optional<std::string> WhyStillOpen(const Finding& finding, Kernel& kernel, const EntryInfo& entry) {
  if (finding.code.empty() ? finding.last_commit == entry.commit_id : finding.code == entry.code)
    return "its case did not fail in this run, but the kernel's code has not changed";
  const std::optional<Settings> settings = OwnSettings(finding, kernel.settings());
  if (!settings) return WhyNotPassing(finding, kernel);
  try {
    Kernel own(*settings);
    return WhyNotPassing(finding, own);
  } catch (const InputError& error) {
    return fmt::format("it cannot be tried under its own settings: {}", error.what());
  }
}

}  // namespace attnfuzz
