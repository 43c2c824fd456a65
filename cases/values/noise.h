// Counter-based random numbers with the same bits on every machine: integer hashes and single IEEE operations only.
#pragma once

#include <cstdint>

#include "base/random.h"
#include "cases/dtype.h"

namespace attnfuzz {

enum class Noise { kNormal, kUniform /* [0, 1) */, kSigns /* -1 or 1 */ };

// Fills `rows` rows of `width` values with noise * gain + shift. Row r has the key SubKey(key, first_row + r).
void NoiseRows(Noise noise, uint64_t key, int64_t first_row, int64_t rows, int64_t width, float gain, float shift,
               float* values);

// Clamps values to [-limit, limit], keeping NaN, and stores them rounded to f32, f16 or bf16.
void StoreRounded(const float* values, int64_t count, float limit, DType dtype, void* target);

}  // namespace attnfuzz
