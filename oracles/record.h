// What is recorded of a judged kernel. The harness fills these in and the database stores them, and neither knows the
// other.
#pragma once

#include <cstdint>
#include <string>

#include "oracles/verdict.h"

namespace attnfuzz {

// One kernel of a run.
struct EntryInfo {
  std::string kernel, commit_id, repo, subject, device = "cpu";
  int threads = 1;
  std::string allow;                             // Names, separated by commas.
  std::string versions = "{}", settings = "{}";  // JSON.
  std::string code;                              // See Commit::code. Only findings store it.
};

// What is logged of one case on one kernel.
struct Outcome {
  Verdict verdict = Verdict::kUndecided;
  Figures figures;
  uint64_t output_hash = 0;
  int64_t ns = -1;  // Negative if unknown.
  bool sampled = false;
};

}  // namespace attnfuzz
