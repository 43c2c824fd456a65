// The budget's formula, for scalar, SIMD and CUDA callers alike. docs/verdict.md derives it.
//
// A caller that knows a row's scores, their maximum and its weights p goes through these steps:
//   1. ScoreRule::Error for each key. If one key is dominant, its error is the row's `shift` and becomes 0, and
//      every other key's error grows by it: softmax ignores what all scores share.
//   2. KeyBudget::High, Unrounded and WeightError for each key, summed over the row into a RowSums.
//   3. Under `dequant` and `low-sums`, KeyBudget::ValueError and SumError are added to each weight's error, but not
//      to RowSums::moved.
//   4. RowBudget, given the weights' errors times |V|.
//   5. Where V is noise, RowBudget::Length, for the row as a whole.
//
// Vector code must be compiled for its own instruction set. So a SIMD target includes this header a second time, with
// ATTNFUZZ_BUDGET_TARGET naming a namespace for its copy of the templates. Everyone else uses those in `plain`.
#ifndef ATTNFUZZ_ORACLES_BUDGET_H_
#define ATTNFUZZ_ORACLES_BUDGET_H_

#include "oracles/score.h"

namespace attnfuzz {

inline constexpr double kUndecidedAbove = 0.2;  // Weights that may move by more than this leave no meaningful answer.
// Clear of 1/2, so that every oracle decides alike between two keys whose scores all but tie.
inline constexpr double kDominantAbove = 0.5 + 0x1p-20;
inline constexpr double kLargestExponent = 100;
inline constexpr double kWalkDeviations = 6;
inline constexpr Precision kFp8Weight = {0x1p-4, 0x1p-10, 448};  // e4m3.

// The formula's coefficients for one call. Plain data, to be passed to a device by value.
struct Arithmetic : Precision {
  Arithmetic(const Attention& a, Allowances allowances)
      : Precision(PrecisionOf(a.dtype())), allow(InEffect(a, allowances)), scoring(a, allowances) {
    const double roundings = Has(kSplit) ? 2 : 1;
    weight_unit = scoring.tf32 + roundings * unit + (Has(kFp8Weights) ? kFp8Weight.unit : 0);
    out_tiny = (roundings + (Has(kDequant) ? 2 : 0)) * tiny;
  }

  ATTNFUZZ_ANYWHERE bool Has(Allowance allowance) const { return (allow & allowance) != 0; }

  Allowances allow;
  Scoring scoring;
  double weight_unit, out_tiny;
};

struct RowSums {
  double keys = 0;  // How many are visible.
  double max = 0, lse = 0;
  double shift = 0;                 // The dominant key's score error, or 0.
  double unrounded = 0, moved = 0;  // The sums of Unrounded and of WeightError.
  double walk = 0;                  // The sum of WeightError squared times the squared length of the key's V.
};

// The budgets of a row that sees a key.
class RowBudget {
 public:
  ATTNFUZZ_ANYWHERE RowBudget(const Arithmetic& c, const RowSums& row)
      : decided_(row.moved <= kUndecidedAbove),
        unit_(c.unit),
        moved_(decided_ ? row.moved : kUndecidedAbove),
        growth_(1 / (1 - moved_)),
        walk_(row.walk),
        floor_(c.out_tiny + row.keys * (0x1p-125 + (c.Has(kLowSums) ? 2 * c.tiny : 0))) {
    const double sum_moved = c.Has(kRoundedSum) ? moved_ : fmin(row.unrounded, kUndecidedAbove);
    lse_ = row.shift - log(1 - sum_moved) + 4 * kUlp32 * (fabs(row.max) + fabs(row.lse));
    if (c.Has(kLowLse)) lse_ += c.unit * (fabs(row.lse) + lse_) + c.tiny;
  }

  ATTNFUZZ_ANYWHERE bool decided() const { return decided_; }
  ATTNFUZZ_ANYWHERE double Lse() const { return lse_; }

  // `spread` is the sum over keys of the weight's error times |v|, in this element's channel.
  ATTNFUZZ_ANYWHERE double Out(double out, double spread) const {
    const double inner = (spread + moved_ * fabs(out)) * growth_;
    return inner + unit_ * (fabs(out) + inner) + floor_;
  }

  // For the length of the row's error, where the signs of V are fair coins: the weights' errors then add like a random
  // walk. `length` is the answer's.
  ATTNFUZZ_ANYWHERE double Length(double length, double channels) const {
    const double inner = (sqrt(walk_) * (1 + kWalkDeviations / sqrt(channels)) + moved_ * length) * growth_;
    return inner + unit_ * (length + inner) + floor_ * sqrt(channels);
  }

 private:
  bool decided_;
  double unit_, moved_, growth_, walk_, floor_, lse_ = 0;
};

}  // namespace attnfuzz

#define ATTNFUZZ_BUDGET_TARGET plain
#endif  // ATTNFUZZ_ORACLES_BUDGET_H_

#ifdef ATTNFUZZ_BUDGET_TARGET
#include "oracles/score.h"

namespace attnfuzz::ATTNFUZZ_BUDGET_TARGET {

// The terms of one visible key.
template <typename Math>
struct KeyBudget {
  using N = typename Math::Number;

  // The most that the weight may become.
  static ATTNFUZZ_ANYWHERE N High(N log_p, N error) { return CappedExp(log_p + error); }

  // The weight's error after an addition for each of the row's `keys`, and a merge through a rounded LSE.
  static ATTNFUZZ_ANYWHERE N Unrounded(N p, N high, N keys, N max) {
    return (high - p) + (keys + Math::Of(8) + Math::Abs(max)) * Math::Of(kUlp32) * high;
  }

  // The most that underflow takes from any weight of a row.
  static ATTNFUZZ_ANYWHERE N Underflow(const Arithmetic& c, N shift) { return Math::Of(c.tiny) * CappedExp(shift); }

  // What `fp8-weights` adds to that. Weights are rounded before they are normalized, when the heaviest is 1 or more.
  static ATTNFUZZ_ANYWHERE N Fp8Underflow(N highest) { return Math::Of(kFp8Weight.tiny) * highest; }

  // What rounding the weight to T adds to its error.
  static ATTNFUZZ_ANYWHERE N Rounding(const Arithmetic& c, N high, N underflow) {
    return Math::Max(Math::Of(c.weight_unit) * high, Math::Min(high, underflow));
  }

  // The weight's error in all. Near f32's least subnormal, 2^-149, it can exceed the weight: the exponential, a
  // rescaling and the division by the sum may each round up, by half of that step or to twice the number.
  static ATTNFUZZ_ANYWHERE N WeightError(const Arithmetic& c, N unrounded, N high, N underflow) {
    return unrounded + Math::Max(Rounding(c, high, underflow), Math::Min(Math::Of(7) * high, Math::Of(3 * 0x1p-150)));
  }

  // Under `dequant`, the rounding of the key's V.
  static ATTNFUZZ_ANYWHERE N ValueError(const Arithmetic& c, N p, N weight_error) {
    return Math::Of(c.unit + 2 * kUlp32) * (p + weight_error);
  }

  // Under `low-sums`, each heavy key rounds the running sum twice. Adding a light key errs by no more than that key.
  struct SumGrowth {
    N heavy, light;
  };
  static ATTNFUZZ_ANYWHERE N Heavy(const Arithmetic& c, N high) {
    return Math::IfAbove(high, Math::Of(c.unit), Math::Of(1), Math::Of(0));
  }
  static ATTNFUZZ_ANYWHERE SumGrowth Growth(const Arithmetic& c, N keys, N heavy_keys) {
    const N steps = Math::Of(2) * heavy_keys + Math::Of(4);
    return {CappedExp(steps * Math::Of(c.unit)) - Math::Of(1), CappedExp((keys + steps) * Math::Of(c.unit))};
  }
  static ATTNFUZZ_ANYWHERE N SumError(const Arithmetic& c, N high, const SumGrowth& growth) {
    return high * Math::IfAbove(high, Math::Of(c.unit), growth.heavy, growth.light);
  }

 private:
  static ATTNFUZZ_ANYWHERE N CappedExp(N x) { return Math::Exp(Math::Min(x, Math::Of(kLargestExponent))); }
};

}  // namespace attnfuzz::ATTNFUZZ_BUDGET_TARGET
#undef ATTNFUZZ_BUDGET_TARGET
#endif
