#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>
#include <vector>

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
  kInaccurate,  // Within budget, but past --max-rms.
};
inline constexpr int kVerdictCount = 13;

constexpr bool IsFailure(Verdict verdict) { return verdict > Verdict::kRefused; }
std::string_view Name(Verdict verdict);  // "pass", "over-budget", "accepted-invalid", ...
std::optional<Verdict> ParseVerdict(std::string_view name);

// Over decided rows. NaN where there is nothing to measure, but `ratio` is then 0.
struct Figures {
  static constexpr double kAbsent = std::numeric_limits<double>::quiet_NaN();
  double ratio = 0;  // The worst error as a share of its budget. Infinite for Verdict::kNonfinite.
  double rms = kAbsent, bias = kAbsent, max_error = kAbsent, lse_error = kAbsent;
};

// The element that decided a failure, or else the one with the highest ratio.
struct Worst {
  size_t row = 0;  // In Expected::rows. Its size for a row outside the sample.
  bool in_lse = false;
  std::array<int64_t, 4> index{};  // Batch, head, query, channel.
  double got = 0, want = 0, budget = 0;
};

struct Judgement {
  Verdict verdict = Verdict::kUndecided;  // From kPass to kNanHidden, and never kRefused.
  Figures figures;
  std::optional<Worst> worst;
  std::vector<size_t> failed_rows;  // In Expected::rows: each row that breaks any rule.
};

// Where `expected` is sampled, every other row that sees a key and has tame inputs must still be finite.
Judgement Judge(const Attention& attention, const Expected& expected, const Output& output, EmptyRows empty_rows);

}  // namespace attnfuzz
