// The errors of one output, added up row by row.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "oracles/compare.h"
#include "oracles/figures.h"

namespace attnfuzz {

// The scale of `rms` and `bias` is at least this share of the type's spacing. Rounding ordinary numbers costs 0.29 of
// it, so the floor acts only where the answers happen to be nearly representable.
inline constexpr double kLeastRounding = 0.25;

struct Tally {
  void Add(const RowErrors& row, int64_t count) {
    elements += static_cast<double>(count);
    total.ratio = std::max(total.ratio, row.ratio);
    total.max_error = std::max(total.max_error, row.max_error);
    total.squares += row.squares;
    total.signed_errors += row.signed_errors;
    total.rounding_squares += row.rounding_squares;
    total.spacing_squares += row.spacing_squares;
    total.sharp |= row.sharp;
  }

  OutputFigures Summary() const {
    if (elements == 0) return {};
    const double scale =
        std::sqrt(std::max(total.rounding_squares, kLeastRounding * kLeastRounding * total.spacing_squares) / elements);
    return {total.ratio, std::sqrt(total.squares / elements) / scale, total.signed_errors / elements / scale,
            total.max_error};
  }

  std::vector<double> got;  // The row last read.
  RowErrors total;
  double elements = 0;
};

}  // namespace attnfuzz
