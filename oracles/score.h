// A key's score and how far a kernel may get it wrong, for every oracle. budget.h says how this header is included.
#ifndef ATTNFUZZ_ORACLES_SCORE_H_
#define ATTNFUZZ_ORACLES_SCORE_H_

#include "cases/attention.h"
#include "oracles/precision.h"
#include "oracles/rules.h"

namespace attnfuzz {

inline constexpr double kFastTanhError = 0x1p-11;  // Relative, as NVIDIA documents it for tanh.approx.f32.

// Those that count in this call.
inline Allowances InEffect(const Attention& a, Allowances allow) {
  return a.k_scales ? allow : allow & ~kQuantizedAllowances;
}

// The rule's coefficients for one call.
struct Scoring {
  Scoring(const Attention& a, Allowances allow)
      : scale(a.Scale()), cap(a.options.softcap), caps_bias(a.caps_bias && cap > 0) {
    allow = InEffect(a, allow);
    const Precision precision = PrecisionOf(a.dtype());
    const bool f32 = a.dtype() == DType::kF32;
    const double prescale = (allow & kPrescale) != 0 ? 2 * precision.unit : 0;
    const double low = (allow & kLowScores) != 0 ? precision.unit : 0;
    tf32 = f32 && (allow & kTf32) != 0 ? 0x1p-9 : 0;
    per_size = tf32 + static_cast<double>(a.head_dim() + 12) * kUlp32 + prescale;
    per_dot = prescale + 3 * low;
    per_bias = 2 * kUlp32 + low;
    per_query = per_key = prescale != 0 ? precision.tiny * std::fmax(1.0, std::fabs(scale)) : 0;
    if ((allow & kDequant) != 0) {  // K is rounded, and so is a Q of codes.
      per_size += (a.q_scales ? 2 : 1) * precision.unit;
      per_query += precision.tiny * std::fabs(scale);
      per_key += a.q_scales ? precision.tiny * std::fabs(scale) : 0;
    }
    if ((allow & kInt8Q) != 0) {  // Steps of max |q| / 127, with the step itself rounded to f16.
      per_key += 0x1p-18 * std::fabs(scale);
      per_key_and_peak = (0x1p-8 + 0x1p-10) * std::fabs(scale);
    }
    exp_error = f32 ? 0x1p-21 : 0x1p-13;
    per_tanh = (f32 ? 0x1p-21 : 0x1p-16) + 3 * low + ((allow & kFastTanh) != 0 ? kFastTanhError : 0);
  }

  // Whether a score is its dot plus its bias. Only then may an oracle use ScoreRule::LinearError.
  ATTNFUZZ_ANYWHERE bool IsLinear() const { return cap == 0; }

  // What a dot may lose to underflow and to steps of a fixed size is QueryError + KeyError x the sum of every |k|.
  ATTNFUZZ_ANYWHERE bool HasInputError() const { return per_query > 0 || per_key > 0; }
  ATTNFUZZ_ANYWHERE double QueryError(double query_sum) const { return per_query * query_sum; }
  ATTNFUZZ_ANYWHERE double KeyError(double query_peak) const { return per_key + per_key_and_peak * query_peak; }

  double scale, cap;
  bool caps_bias;
  double tf32, per_size, per_dot, per_bias, per_tanh, exp_error;
  double per_query, per_key, per_key_and_peak = 0;
};

// How large ALiBi's bias may be inside a kernel, which may count positions from anywhere. Budgets take the row's
// largest score to be that much larger: once where it is merged, and thrice in a score's error.
inline double AlibiReach(const Attention& a, int64_t b, int64_t h) {
  return std::fabs(a.Slope(b, h)) * static_cast<double>(a.q.shape[2] + a.k.shape[2]);
}
inline constexpr double kReachesInScore = 3;

}  // namespace attnfuzz
#endif  // ATTNFUZZ_ORACLES_SCORE_H_

#ifdef ATTNFUZZ_BUDGET_TARGET
namespace attnfuzz::ATTNFUZZ_BUDGET_TARGET {

// `dot` is q.k x scale, `size` is |q|.|k| x |scale|, and `inputs` is the error that
// Scoring::HasInputError tells of. `bias` is that of Attention::Bias, and `max` is the row's largest score.
template <typename Math>
struct ScoreRule {
  using N = typename Math::Number;

  static ATTNFUZZ_ANYWHERE N Score(const Scoring& c, N dot, N bias) {
    return (c.IsLinear() ? dot : Capped(c, dot)) + bias;
  }

  // Under the convention that caps the bias, a visible key's bias is part of its dot. This comes before the rest.
  static ATTNFUZZ_ANYWHERE void MoveBias(const Scoring& c, N& dot, N& bias) {
    if (!c.caps_bias) return;
    const N hidden = Math::Of(-kInfinity), zero = Math::Of(0);
    dot = dot + Math::IfAbove(bias, hidden, bias, zero);
    bias = Math::IfAbove(bias, hidden, zero, hidden);
  }

  // How far a score and its exponential may be off. That is the sum of the error at a maximum of 0 and MaxError.
  static ATTNFUZZ_ANYWHERE N Error(const Scoring& c, N dot, N size, N inputs, N score, N max) {
    if (!c.IsLinear()) return CappedError(c, Cap(c, dot, size, inputs), score, max);
    return LinearError(c, dot, size, inputs, score, max) + Math::Of(c.per_bias) * Math::Abs(score - dot);
  }

  // The cap flattens the dot's error too, by its steepest slope within that error. A tanh errs by a share of its value
  // and, if it is made of exponentials, by a few ulp of 1.
  struct CappedDot {
    N value, error;
  };
  static ATTNFUZZ_ANYWHERE CappedDot Cap(const Scoring& c, N dot, N size, N inputs) {
    const N cap = Math::Of(c.cap), off = inputs + Math::Of(c.per_dot) * Math::Abs(dot) + Math::Of(c.per_size) * size;
    const N capped = Capped(c, dot), least = Capped(c, Math::Max(Math::Abs(dot) - off, Math::Of(0))) / cap;
    const N moved = Math::Min(off * (Math::Of(1) - least * least), cap + cap);
    return {capped, moved + Math::Of(c.per_tanh) * (Math::Abs(capped) + moved) + Math::Of(0x1p-21 * c.cap)};
  }
  static ATTNFUZZ_ANYWHERE N CappedError(const Scoring& c, const CappedDot& dot, N score, N max) {
    const N zero = Math::Of(0);
    return LinearError(c, zero, zero, zero, score, max) + Math::Of(c.per_bias) * Math::Abs(score - dot.value) +
           dot.error;
  }

  static ATTNFUZZ_ANYWHERE N MaxError(N max) { return Math::Of(2 * kUlp32) * Math::Abs(max); }

  // All of Error where the score is the dot. What a row's keys share comes first, so that a loop can hoist it.
  static ATTNFUZZ_ANYWHERE N LinearError(const Scoring& c, N dot, N size, N inputs, N score, N max) {
    return Math::Of(c.exp_error) + MaxError(max) + inputs + Math::Of(2 * kUlp32) * Math::Abs(score) +
           Math::Of(c.per_dot) * Math::Abs(dot) + Math::Of(c.per_size) * size;
  }

 private:
  static ATTNFUZZ_ANYWHERE N Capped(const Scoring& c, N dot) {
    const N one = Math::Of(1), fall = Math::Exp(Math::Of(-2 / c.cap) * Math::Abs(dot));
    return Math::IfAbove(dot, Math::Of(0), Math::Of(c.cap), Math::Of(-c.cap)) * (one - fall) / (one + fall);
  }
};

}  // namespace attnfuzz::ATTNFUZZ_BUDGET_TARGET
#endif
