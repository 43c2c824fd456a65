// The budgets of the gradients, for scalar and SIMD callers alike. docs/backward.md says what they allow.
//
// With g for dout:  dP = g V^T,  delta = g.out,  dS = P (dP - delta),
//                   dQ = scale dS K,  dK = scale dS^T Q,  dV = P^T g.
//
// A caller goes through a row's keys twice. First TermBudget::Weigh gives each its P and dP, from which the error of
// delta follows. Then TermBudget::Bias and Dot give dS. Each element of a gradient is a sum of such weights times the
// elements of an input, and LineBudget has its budget. oracles/budget.h says how this header is included.
#ifndef ATTNFUZZ_ORACLES_GRADIENTS_BUDGET_H_
#define ATTNFUZZ_ORACLES_GRADIENTS_BUDGET_H_

#include "oracles/budget.h"

namespace attnfuzz {

inline constexpr double kGradientTiny = 0x1p-120;  // What a product in f32 may flush.
inline constexpr double kLeastLogTerm = -700;      // A lighter weight is no term of a sum: it is zero even in f64.

// The formula's coefficients for one call.
struct GradientArithmetic : Arithmetic {
  GradientArithmetic(const Attention& a, Allowances allowances)
      : Arithmetic(a, allowances),
        largest(a.dtype() == DType::kF16 ? limit : 0x1p120),
        widest(std::fmax(1, std::fabs(scoring.scale))) {
    const double low = Has(kLowScores) ? 1 : 0, channels = static_cast<double>(a.v_dim());
    weight_unit = scoring.tf32 + unit;
    dp_per_size = scoring.tf32 + (channels + 12) * kUlp32;
    dp_unit = low * unit;
    dp_tiny = low * tiny + kGradientTiny;
    delta_unit = (channels + 4) * kUlp32 + 2 * low * unit;
    slope_error = 2 * kUlp32 + 2 * low * unit;
    // dS is rounded to T before or after it is scaled. Eager code rounds it after each step, also inside the cap.
    const double steps = 1 + low * (scoring.IsLinear() ? 2 : 6), roundings = steps + (Has(kPrescale) ? 2 : 0);
    const double gain = widest * std::fmax(1, low * scoring.cap);
    ds_unit = scoring.tf32 + roundings * unit;
    ds_tiny = roundings * tiny * gain;
    ds_growth = std::exp2(steps) - 1;  // Each of them may double a value that underflows.
    largest_ds = largest / gain;
  }

  double largest;  // A sum whose terms pass this may overflow a correct kernel.
  double widest;   // What the scale may make of an error at underflow.
  double dp_per_size, dp_unit, dp_tiny, delta_unit, slope_error, ds_unit, ds_tiny, ds_growth, largest_ds;
};

// What is known of the weights that one row of a gradient sums over. A weight's `top` is its magnitude plus its error.
struct Line {
  // Clear of the type's unit, so that every oracle decides alike among equal weights.
  double HeavyAbove(const Arithmetic& c) const { return c.unit * (1 + 0x1p-20) * total; }
  // Under `low-sums`, the factors on a heavy and on a light top that add to its error.
  plain::KeyBudget<ScalarMath>::SumGrowth Growth(const Arithmetic& c) const {
    return plain::KeyBudget<ScalarMath>::Growth(c, terms, heavy);
  }

  double terms = 0, total = 0;  // How many tops are not zero, and their sum.
  double heavy = 0;             // How many are above HeavyAbove.
};

class LineBudget {
 public:
  // A kernel may sum a line in f32 in `parts` shares, and round each to T. `slots` counts its terms, hidden ones too.
  LineBudget(const GradientArithmetic& c, const Line& line, double parts, double slots)
      : unit_(c.unit),
        largest_(c.largest),
        per_top_((line.terms + 8) * kUlp32 + (parts > 1 ? c.unit : 0)),
        floor_(parts * c.tiny * c.widest + slots * (kGradientTiny + (c.Has(kLowSums) ? 2 * c.tiny : 0))) {
    const double scale = std::fabs(c.scoring.scale);
    if (c.Has(kPrescale)) floor_ += c.tiny * c.widest * line.total / (scale > 0 ? scale : 1);
  }

  // `errors` and `tops` are the sums of those times the magnitudes of the input, in this element's channel.
  ATTNFUZZ_ANYWHERE float Of(double exact, double errors, double tops) const {
    const double inner = errors + per_top_ * tops, high = std::fabs(exact) + inner;
    const double budget = (inner + unit_ * high + floor_) * (1 + kUlp32);  // So that it is not rounded down.
    return static_cast<float>(high <= largest_ && tops <= largest_ ? budget : kInfinity);
  }

 private:
  double unit_, largest_, per_top_, floor_;
};

}  // namespace attnfuzz

#define ATTNFUZZ_GRADIENT_TARGET plain
#endif  // ATTNFUZZ_ORACLES_GRADIENTS_BUDGET_H_

#ifdef ATTNFUZZ_GRADIENT_TARGET
namespace attnfuzz::ATTNFUZZ_GRADIENT_TARGET {

// The terms of one query and one key. They are all zero if that key is hidden.
template <typename Math>
struct TermBudget {
  using N = typename Math::Number;

  struct Bounded {
    N value, error;
    ATTNFUZZ_ANYWHERE N Top() const { return Math::Abs(value) + error; }
  };
  struct Term {
    Bounded p, dp;
    Bounded slope;  // Of the soft cap, if there is one.
  };
  // As ScoreRule takes them, and g.v with the sum of its terms' magnitudes.
  struct Products {
    N dot, size, inputs, bias, dp, dp_size;
  };
  // From the forward pass. An LSE of infinity hides every key.
  struct Softmax {
    N max, lse, lse_budget;
  };

  // The weight is made anew from the saved LSE, so no error of a score cancels.
  static ATTNFUZZ_ANYWHERE Term Weigh(const GradientArithmetic& c, Products x, const Softmax& row) {
    using Rule = ScoreRule<Math>;
    const N zero = Math::Of(0), one = Math::Of(1);
    Rule::MoveBias(c.scoring, x.dot, x.bias);
    N score = x.dot + x.bias, error = zero;
    Bounded slope{one, zero};
    if (c.scoring.IsLinear()) {
      error = Rule::Error(c.scoring, x.dot, x.size, x.inputs, score, row.max);
    } else {
      const typename Rule::CappedDot capped = Rule::Cap(c.scoring, x.dot, x.size, x.inputs);
      const N tanh = capped.value / Math::Of(c.scoring.cap), off = capped.error / Math::Of(c.scoring.cap);
      score = capped.value + x.bias;
      error = Rule::CappedError(c.scoring, capped, score, row.max);
      slope = {one - tanh * tanh, (Math::Of(2) * Math::Abs(tanh) + off) * off + Math::Of(c.slope_error)};
    }
    const N log_p = score - row.lse, growth = Math::IfAbove(log_p, Math::Of(-kInfinity), error + row.lse_budget, zero);
    const auto if_seen = [&](N value) __attribute__((always_inline)) {
      return Math::IfAbove(log_p + growth, Math::Of(kLeastLogTerm), value, zero);
    };
    const N p = if_seen(Math::Exp(Math::Min(log_p, zero))), high = if_seen(KeyBudget<Math>::High(log_p, growth));
    return {{p, KeyBudget<Math>::WeightError(c, Math::Max(high - p, zero), high, Math::Of(c.tiny))},
            {x.dp, Math::Of(c.dp_per_size) * x.dp_size + Math::Of(c.dp_unit) * Math::Abs(x.dp) + Math::Of(c.dp_tiny)},
            slope};
  }

  // Its part in the error of a delta that is summed from the weights of a row's `keys`.
  static ATTNFUZZ_ANYWHERE N DeltaError(const Term& t, N keys) {
    const N size = Math::Abs(t.dp.value);
    return t.p.error * size + t.p.Top() * (t.dp.error + (keys + Math::Of(4)) * Math::Of(kUlp32) * size);
  }

  // The gradient of the key's bias.
  static ATTNFUZZ_ANYWHERE Bounded Bias(const Term& t, const Bounded& delta) {
    const N gap = t.dp.value - delta.value;
    const N gap_error =
        t.dp.error + delta.error + Math::Of(2 * kUlp32) * (Math::Abs(t.dp.value) + Math::Abs(delta.value));
    return {t.p.value * gap, t.p.error * Math::Abs(gap) + t.p.Top() * gap_error};
  }

  // The gradient of q.k, rounded to T.
  static ATTNFUZZ_ANYWHERE Bounded Dot(const GradientArithmetic& c, const Term& t, Bounded ds) {
    if (!c.scoring.IsLinear()) ds = {ds.value * t.slope.value, ds.error * t.slope.value + ds.Top() * t.slope.error};
    ds = {ds.value * Math::Of(c.scoring.scale), ds.error * Math::Of(std::fabs(c.scoring.scale))};
    const N top = ds.Top(), underflow = Math::Min(Math::Of(c.ds_growth) * top, Math::Of(c.ds_tiny));
    return {ds.value, ds.error + Math::Max(Math::Of(c.ds_unit) * top, underflow)};
  }
};

}  // namespace attnfuzz::ATTNFUZZ_GRADIENT_TARGET
#undef ATTNFUZZ_GRADIENT_TARGET
#endif
