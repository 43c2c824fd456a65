// Counter-based random numbers with the same bits on every machine: integer hashes and single IEEE operations only.
#pragma once

#include <cstdint>

#include "cases/dtype.h"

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

enum class Noise { kNormal, kUniform /* [0, 1) */, kSigns /* -1 or 1 */ };

// Fills `rows` rows of `width` values with noise * gain + shift. Row r has the key SubKey(key, first_row + r).
void NoiseRows(Noise noise, uint64_t key, int64_t first_row, int64_t rows, int64_t width, float gain, float shift,
               float* values);

// Clamps values to [-limit, limit], keeping NaN, and stores them rounded to f32, f16 or bf16.
void StoreRounded(const float* values, int64_t count, float limit, DType dtype, void* target);

}  // namespace attnfuzz
