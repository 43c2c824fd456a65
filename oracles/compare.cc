#include "oracles/compare.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "oracles/compare.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <typename D>
HWY_INLINE void CompareVectors(D d, const double* got, const double* want, const double* budget, int64_t count,
                               const Precision& precision, RowErrors& errors) {
  if (count == 0) return;
  const auto zero = hn::Zero(d), exponent_bits = hn::Set(d, kInfinity);
  auto ratio = zero, max_error = zero, squares = zero, signed_errors = zero, rounding = zero, spacings = zero;
  auto sharpness = zero;
  for (int64_t i = 0; i < count; i += static_cast<int64_t>(hn::Lanes(d))) {
    const auto answer = hn::LoadU(d, want + i), allowed = hn::LoadU(d, budget + i);
    const auto error = hn::LoadU(d, got + i) - answer;
    ratio = hn::Max(ratio, hn::Abs(error) / allowed);
    max_error = hn::Max(max_error, hn::Abs(error));
    squares = hn::MulAdd(error, error, squares);
    signed_errors = signed_errors + hn::IfThenZeroElse(answer == zero, hn::Xor(error, hn::And(answer, hn::SignBit(d))));
    sharpness = hn::Max(sharpness, hn::Abs(answer) - allowed);

    const auto spacing =
        hn::Max(hn::And(answer, exponent_bits) * hn::Set(d, 2 * precision.unit), hn::Set(d, 2 * precision.tiny));
    const auto aligner = spacing * hn::Set(d, 0x1.8p52);  // Its last place is the spacing, so adding it rounds.
    const auto lost = ((answer + aligner) - aligner) - answer;
    rounding = hn::MulAdd(lost, lost, rounding);
    spacings = hn::MulAdd(spacing, spacing, spacings);
  }
  errors.ratio = std::max(errors.ratio, hn::GetLane(hn::MaxOfLanes(d, ratio)));
  errors.max_error = std::max(errors.max_error, hn::GetLane(hn::MaxOfLanes(d, max_error)));
  errors.squares += hn::GetLane(hn::SumOfLanes(d, squares));
  errors.signed_errors += hn::GetLane(hn::SumOfLanes(d, signed_errors));
  errors.rounding_squares += hn::GetLane(hn::SumOfLanes(d, rounding));
  errors.spacing_squares += hn::GetLane(hn::SumOfLanes(d, spacings));
  errors.sharp |= !hn::AllFalse(d, sharpness > zero);
}

}  // namespace

bool AllFiniteImpl(const double* values, int64_t count) {
  int64_t finite = 0;
  ATTNFUZZ_SHORT_LOOP
  for (int64_t i = 0; i < count; ++i) finite += std::fabs(values[i]) < kInfinity ? 1 : 0;
  return finite == count;
}

double LengthOfImpl(const double* values, int64_t count) {
  const hn::ScalableTag<double> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  auto squares = hn::Zero(d);
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes)
    squares = hn::MulAdd(hn::LoadU(d, values + i), hn::LoadU(d, values + i), squares);
  double sum = hn::GetLane(hn::SumOfLanes(d, squares));
  for (; i < count; ++i) sum += values[i] * values[i];
  return std::sqrt(sum);
}

void CompareRowImpl(const double* got, const double* want, const double* budget, int64_t count,
                    const Precision& precision, RowErrors& errors) {
  const hn::ScalableTag<double> d;
  const int64_t whole = count - count % static_cast<int64_t>(hn::Lanes(d));
  CompareVectors(d, got, want, budget, whole, precision, errors);
  CompareVectors(hn::CappedTag<double, 1>(), got + whole, want + whole, budget + whole, count - whole, precision,
                 errors);
}

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnfuzz {

HWY_EXPORT(AllFiniteImpl);
HWY_EXPORT(LengthOfImpl);
HWY_EXPORT(CompareRowImpl);

bool AllFinite(const double* values, int64_t count) { return HWY_DYNAMIC_DISPATCH(AllFiniteImpl)(values, count); }

double LengthOf(const double* values, int64_t count) { return HWY_DYNAMIC_DISPATCH(LengthOfImpl)(values, count); }

RowErrors CompareRow(const double* got, const double* want, const double* budget, int64_t count,
                     const Precision& precision) {
  RowErrors errors;
  HWY_DYNAMIC_DISPATCH(CompareRowImpl)(got, want, budget, count, precision, errors);
  return errors;
}

}  // namespace attnfuzz
#endif
