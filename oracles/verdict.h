#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "oracles/figures.h"
#include "oracles/oracle.h"

namespace attnfuzz {

// The database stores these numbers: only append.
enum class Verdict : int32_t {
  kPass,
  kUndecided,
  kRefused,
  kNonfinite,
  kOverBudget,
  kEmptyRow,
  kNanHidden,
  kMemory,
  kAcceptedInvalid,
  kCrash,
  kHang,
  kError,
  kInaccurate,  // Each element is within its budget, but a row is not, or the whole is past --max-rms.
  kBitsDiffer,  // Two calls break an invariant that the kernel has promised.
};
inline constexpr int kVerdictCount = 14;

constexpr bool IsFailure(Verdict verdict) { return verdict > Verdict::kRefused; }
// Whether the verdict comes from the numbers in the output, and not from how the call went.
constexpr bool IsNumeric(Verdict verdict) {
  return (verdict >= Verdict::kNonfinite && verdict <= Verdict::kNanHidden) || verdict == Verdict::kInaccurate;
}

// Whether those numbers are finite, and too far from the answer.
constexpr bool IsBeyondBudget(Verdict verdict) {
  return verdict == Verdict::kOverBudget || verdict == Verdict::kInaccurate;
}

std::string_view Name(Verdict verdict);  // "pass", "over-budget", "accepted-invalid", ...
std::optional<Verdict> ParseVerdict(std::string_view name);

// The element that decided a failure, or else the one with the highest ratio.
struct Worst {
  size_t row = 0;  // In Expected::rows. Its size for a row outside the sample, and for a gradient.
  OutputId output = kOut;
  std::array<int64_t, 4> index{};  // Batch, head, token, channel.
  double got = 0, want = 0, budget = 0;
  bool whole_row = false;  // Then `got` is the length of the row's error, and `want` that of its answer.
  bool padded = false;     // The row lies past its sequence's length.
};

// How wrong the worst of the failed rows is: the length of its error, over that of the answer or of the output if that
// is longer.
struct RelativeError {
  static constexpr double kWhole = 2;  // The most that finite values reach. A row that breaks another rule has it too.

  double total = 0;
  double excess = 0;  // Counts only what lies beyond the budgets.

  void Raise(const RelativeError& other) {
    total = std::max(total, other.total);
    excess = std::max(excess, other.excess);
  }
};

inline constexpr RelativeError kWhollyWrong = {RelativeError::kWhole, RelativeError::kWhole};

struct Judgement {
  Verdict verdict = Verdict::kUndecided;  // kPass, kUndecided or a numeric one.
  Verdict forward = Verdict::kUndecided;  // As it would be without gradients.
  Figures figures;
  std::optional<Worst> worst;
  std::vector<size_t> failed_rows;  // In Expected::rows: each row that breaks any rule.
  RelativeError error;
  OutputSet failed;  // That of `worst`. Gradients count only if the forward pass is right, and then each that is not.
};

// A sink gives a row with no key a sum, so a kernel that otherwise divides by zero there may well give zeros.
EmptyRows EmptyRowsFor(const Attention& attention, EmptyRows declared);

// Where `expected` is sampled, every other row that sees a key and has tame inputs must still be finite. With
// `track_only`, a budget fails nothing, and so hides no other rule that is broken.
Judgement Judge(const Attention& attention, const Expected& expected, const Outputs& outputs, EmptyRows empty_rows,
                EmptyRows padded_rows = EmptyRows::kAny, bool track_only = false);

}  // namespace attnfuzz
