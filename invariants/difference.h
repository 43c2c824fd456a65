// Comparing the outputs of two related calls. The sign of a zero and the payload of a NaN do not count.
#pragma once

#include <optional>
#include <string>

#include "invariants/relative.h"

namespace attnfuzz {

// In the first output that has one.
struct Difference {
  OutputId output;
  std::string text;  // Its largest element first: "out[0,0,2,0] = 0.25000003, but 0.25 with sequence 0 alone; ..."
};

// Whether a row may hold anything, since it sees no key. Then its LSE always may, and the rest if `any_if_empty`.
bool IsUnspecified(const Attention& attention, const Output& output, const OutputRow& row, bool any_if_empty);

// `own` is what the original call gave, and `other` what the relative did.
std::optional<Difference> FindDifference(const Outputs& own, const Relative& relative, const Outputs& other,
                                         bool any_if_empty);

}  // namespace attnfuzz
