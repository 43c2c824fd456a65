#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <initializer_list>
#include <iterator>

namespace attnfuzz {

// The finalizer of SplitMix64.
constexpr uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// A key for one more coordinate. Noise depends on nothing else, so shrinking a case keeps the values that remain.
constexpr uint64_t SubKey(uint64_t key, int64_t coordinate) {
  return Mix(key + 0x9E3779B97F4A7C15 * (static_cast<uint64_t>(coordinate) + 1));
}

// A seeded stream of choices that is the same with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : key_(Mix(seed)) {}

  uint64_t Bits() { return SubKey(key_, counter_++); }
  double Unit() { return static_cast<double>(Bits() >> 11) * 0x1p-53; }
  bool Chance(double probability) { return Unit() < probability; }

  // Both ends included.
  int64_t Between(int64_t low, int64_t high) {
    return high <= low ? low : low + static_cast<int64_t>(Bits() % static_cast<uint64_t>(high - low + 1));
  }

  // From 1 to `high`, each octave as likely as the next.
  int64_t LogUpTo(int64_t high) {
    if (high <= 1) return 1;
    const int64_t octave =
        int64_t{1} << Between(0, static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(high))) - 1);
    return Between(octave, std::min(high, 2 * octave - 1));
  }

  template <typename Range>
  const auto& Among(const Range& range) {
    return *std::next(std::begin(range), Between(0, std::ssize(range) - 1));
  }

  template <typename T>
  T OneOf(std::initializer_list<T> values) {
    return Among(values);
  }

 private:
  uint64_t key_;
  int64_t counter_ = 0;
};

}  // namespace attnfuzz
