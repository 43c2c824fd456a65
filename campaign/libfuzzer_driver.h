#pragma once

#include "campaign/job.h"

namespace attnfuzz {

// Runs libFuzzer over case lines until the job is done. It keeps the corpus and picks the parents; the mutator is ours.
[[noreturn]] void Search(Job& job);

}  // namespace attnfuzz
