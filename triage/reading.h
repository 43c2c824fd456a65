// Another reading of what a kernel is meant to compute: more allowances, or another library's conventions.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "harness/trial.h"
#include "oracles/rounding.h"

namespace attnfuzz {

struct Reading {
  OutputAllowances allow;
  uint32_t conventions = 0;  // Bits, in the order of their names.

  explicit operator bool() const { return allow || conventions != 0; }
  Reading operator|(const Reading& other) const { return {allow | other.allow, conventions | other.conventions}; }

  std::vector<std::string> Names() const;
  int ConventionsSize() const;  // How many names they count as, in the search for the smallest reading.
  static Reading FromNames(const std::vector<std::string>& names);
};

// Each convention that would change the answer to this case, alone. None explains a gradient beside a right output.
std::vector<Reading> ConventionsFor(const Case& c, const Result& result);

// What a convention's name means, for a sentence that starts "it passes if". Empty for an allowance.
std::string_view ExplainConvention(std::string_view name);

struct Rejudged {
  Result result;
  bool keeps_rows = true;  // Every row that failed under the kernel's own rules is still decided, or sees no key.
};

// A result judged again under a reading, on top of the kernel's own rules. One with no output to judge is unchanged.
Rejudged Rejudge(Trial& trial, const Kernel& kernel, const Result& result, const Reading& reading);

// How what is left of a result's error under `reading` compares with the roundings of `added`.
ErrorSize SizeAgainst(Trial& trial, const Kernel& kernel, const Result& result, const Reading& reading,
                      const OutputAllowances& added);

}  // namespace attnfuzz
