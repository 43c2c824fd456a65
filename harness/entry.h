// What the database logs of a kernel and of its results.
#pragma once

#include "db/run_writer.h"
#include "harness/trial.h"

namespace attnfuzz {

// Throws InputError if --repo is no repository.
EntryInfo EntryOf(const Kernel& kernel);

Outcome OutcomeOf(const Result& result);

}  // namespace attnfuzz
