// What the database logs of a kernel and of its results.
#pragma once

#include "harness/trial.h"
#include "oracles/record.h"

namespace attnfuzz {

// Throws InputError if --repo is no repository.
EntryInfo EntryOf(const Kernel& kernel);

Outcome OutcomeOf(const Result& result);

}  // namespace attnfuzz
