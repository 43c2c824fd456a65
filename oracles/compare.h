// One row of a kernel's output beside the answer.
#pragma once

#include <cstdint>

#include "oracles/precision.h"

namespace attnfuzz {

struct RowErrors {
  double ratio = 0, max_error = 0;
  double squares = 0;           // Sums over the row: of the error squared,
  double signed_errors = 0;     // of the error times the answer's sign,
  double rounding_squares = 0;  // of the squared error of the correctly rounded answer,
  double spacing_squares = 0;   // and of the squared spacing of the type at the answer.
  bool sharp = false;           // Zeros would not pass.
};

bool AllFinite(const double* values, int64_t count);

// The Euclidean one.
double LengthOf(const double* values, int64_t count);

// `got` must be finite.
RowErrors CompareRow(const double* got, const double* want, const double* budget, int64_t count,
                     const Precision& precision);

}  // namespace attnfuzz
