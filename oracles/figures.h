// How far a kernel's outputs are from the answer, over the decided rows.
#pragma once

#include <string>

#include "cases/outputs.h"

namespace attnfuzz {

inline constexpr double kNoFigure = kNan;  // There was nothing to measure.

struct OutputFigures {
  double ratio = kNoFigure, rms = kNoFigure, bias = kNoFigure, max_error = kNoFigure;
};

struct Figures : std::array<OutputFigures, kOutputCount> {
  double ratio = 0;      // The worst error of any output as a share of its budget. Infinite for Verdict::kNonfinite.
  double row_ratio = 0;  // The longest error of a row as a share of that row's budget.
  double quantization_error = kNoFigure;  // As in quantization.h.
};

// std::bit_cast turns Figures into this and back.
using FigureList = std::array<double, sizeof(Figures) / sizeof(double)>;

// Their names in the database and in JSON, in that order.
inline std::vector<std::string> FigureNames() {
  std::vector<std::string> names = {"out_ratio", "rms", "bias", "max_error"};
  for (size_t id = kOut + 1; id < kOutputCount; ++id) {
    for (const char* figure : {"_ratio", "_rms", "_bias", "_error"})
      names.push_back(std::string(kOutputs[id].name) + figure);
  }
  names.insert(names.end(), {"ratio", "row_ratio", "quantization_error"});
  return names;
}

}  // namespace attnfuzz
