// The zoo's loops over elements. They hold no fault and no coverage counter, so the compiler can vectorize them.
#pragma once

#include <cstdint>
#include <limits>

#include "kernels/common/codes.h"

namespace attnfuzz::kernel::zoo {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Channels of a row, as floats `step` apart. A bool gives 0 or -infinity.
void Gather(const View& view, const char* row, Range channels, float* to, int64_t step = 1);
void Scatter(const View& view, char* row, const float* from);
void Spread(const float* from, int64_t count, float* to, int64_t step);

// ReadCodes, ReadScale, and AppendToken for both K and V.
void BlockCodes(int32_t encoding, Bytes block, int64_t channels, float* to);
float BlockScale(int32_t encoding, Bytes row, const char* scales, int64_t n);
void Put(const Problem& p, int64_t b, int64_t kv_head, int64_t i, int64_t slot, const Rounder& rounder = {});

void Fill(float* x, int64_t count, float value);
void Scale(float* x, int64_t count, float factor);
void Divide(float* x, int64_t count, float divisor);
void AddConstant(float* x, int64_t count, float value);
void AddScaled(float* x, int64_t count, const float* y, float factor);
float Sum(const float* x, int64_t count);
float Peak(const float* x, int64_t count);  // Passes over NaN.

// x[n] = x[n] + bias[n], or -infinity where the bias is.
void AddBias(float* x, int64_t count, const float* bias);

// x[n] = x[n] + slope * |first + n|
void AddDistances(float* x, int64_t count, int64_t first, float slope);

// x[key] = 0 for each key of the list that lies below `keys`.
void ShowListed(const int32_t* list, int64_t count, int64_t keys, float* x);

// x[n] = cap * tanh(x[n] / cap). An infinity stays.
enum class Tanh { kLibrary, kOneExponential, kQuotient };
void Cap(float* x, int64_t count, float cap, Tanh how);

// x[n] = exp(x[n] - shift), within 2^-22.
void Exponentiate(float* x, int64_t count, float shift);

// Rounds to a type, but leaves alone what would overflow it. False if it met such a value.
bool Round(float* x, int64_t count, int32_t dtype);
void Truncate(float* x, int64_t count, int kept_bits);
void RoundToE4M3(float* x, int64_t count);  // Of weights.
void RoundToInt8(float* x, int64_t count);  // In steps of the largest magnitude over 127.

// Replaces each value whose magnitude lies in [low, high] by `to`, keeping its sign.
void ReplaceMagnitudes(float* x, int64_t count, float low, float high, float to);

// x[n] = x[n] == from ? yes : no
void Select(float* x, int64_t count, float from, float yes, float no);

// dots[n] = q . key n, where channel c of key n is keys[c * kKeyTile + n].
void Dots(const float* q, const float* keys, int64_t dim, int64_t count, float* dots);

// dots[n] = x . rows[n], where `rows` is [count, dim].
void RowDots(const float* x, const float* rows, int64_t dim, int64_t count, float* dots);
// rows[n] += weights[n] x `x`, likewise.
void AddToRows(const float* weights, const float* x, int64_t count, int64_t dim, float* rows);
// out += weights[n] x values[n] for each n, where `values` is [count, dim].
void AddWeighted(const float* weights, const float* values, int64_t count, int64_t dim, float* out);

// The same, rounding to a type after each key.
void AddWeightedIn(int32_t dtype, const float* weights, const float* values, int64_t count, int64_t dim, float* out);

}  // namespace attnfuzz::kernel::zoo
