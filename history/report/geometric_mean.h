#pragma once

#include <cmath>
#include <cstdint>

namespace attnfuzz {

// Errors and times span orders of magnitude from case to case. In a geometric mean each case counts alike.
class GeometricMean {
 public:
  // Leaves out what has no logarithm: zero, infinity, and the NaN of a figure that was not measured.
  void Add(double value) {
    if (value > 0 && std::isfinite(value)) {
      logs_ += std::log(value);
      ++count_;
    }
  }

  int64_t count() const { return count_; }
  double value() const { return count_ == 0 ? std::nan("") : std::exp(logs_ / static_cast<double>(count_)); }

 private:
  double logs_ = 0;
  int64_t count_ = 0;
};

}  // namespace attnfuzz
