#include "harness/entry.h"

#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "base/words.h"
#include "harness/provenance.h"

namespace attnfuzz {

EntryInfo EntryOf(const Kernel& kernel) {
  const Commit commit = CommitOf(kernel.settings(), kernel.descriptor());
  const Sanitizer& sanitizer = kernel.settings().sanitizer;  // Its times must not be compared with those of bare runs.
  const std::string& interpreter = kernel.descriptor().interpreter;
  return {.kernel = kernel.name(),
          .commit_id = commit.id,
          .repo = commit.repo,
          .subject = commit.subject,
          .device = (interpreter.empty() ? kernel.descriptor().device : interpreter) +
                    (sanitizer ? " under " + sanitizer.tool : ""),
          .threads = kernel.settings().threads,
          .allow = Join(AllowanceNames(kernel.rules().allow), ","),
          .versions = json(kernel.descriptor().versions).dump(),
          .settings = kernel.settings().Stored(),
          .code = commit.code};
}

Outcome OutcomeOf(const Result& result) {
  Outcome outcome = result;
  if (result.verdict >= Verdict::kRefused && result.outputs.empty()) outcome.figures.ratio = kNoFigure;
  return outcome;
}

}  // namespace attnfuzz
