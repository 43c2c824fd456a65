// Programs that show a kernel's fault without attnfuzz, for a bug report.
#pragma once

#include <optional>
#include <string>

#include "db/finding.h"
#include "harness/trial.h"

namespace attnfuzz {

enum class Language { kPython, kCpp };

struct Emitted {
  std::string text;
  Result result;  // Of the case, just now. A program is written even if it passed.
};

// Runs the case to learn which checks it needs, and writes a program that makes the same calls on the same bits.
// `finding` is the stored one that the case came from, if any. `file` is the name that the program will have, or "".
// Throws InputError if the language does not suit the kernel, or the kernel does not take the case.
Emitted Emit(Language language, const Settings& settings, const Case& c, const std::optional<Finding>& finding,
             const std::string& file);

}  // namespace attnfuzz
