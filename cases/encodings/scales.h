// What makes numbers of a tensor's codes. Code times scale is exact in f64, and is what the call means.
#pragma once

#include "cases/encodings/encoding.h"
#include "cases/tensor.h"

namespace attnfuzz {

// The values are those of attnfuzz_scales_per in the C ABI. A head is a key head of one sequence.
enum class ScalesPer : int32_t { kTensor, kHead, kToken };

struct Scales {
  Encoded encoded = Encoded::kNo;
  ScalesPer per = ScalesPer::kTensor;  // kToken for an encoding with blocks.
  // [B, H, S, scales in a row]. An axis along which they are shared has size 1 and stride 0.
  Tensor values;
  float global = 1;

  explicit operator bool() const { return encoded != Encoded::kNo; }
  const Encoding& encoding() const { return EncodingOf(encoded); }
  bool IsPerToken() const { return *this && per == ScalesPer::kToken; }
  double Get(int64_t b, int64_t h, int64_t token, int64_t block) const {
    return values.Get(b, h, token, block) * global;
  }

  // Those of some of the tokens, or of the first channels.
  Scales Tokens(int64_t first, int64_t count) const;
  Scales Channels(int64_t count) const;
};

// [B, H, S, D], of one code to a byte if it has scales.
struct Operand {
  Tensor values;
  Scales scales;
};

// Room for the scales of a tensor of that shape.
Scales ScalesFor(Encoded encoded, ScalesPer per, const std::array<int64_t, kMaxRank>& shape);

// One row of codes, times their scales.
void Dequantize(const Tensor& codes, const Scales& scales, int64_t b, int64_t h, int64_t token, double* row);

// All of them, rounded to a type and within its range.
Tensor Dequantized(const Tensor& codes, const Scales& scales, DType dtype);

// The tensor as it is stored.
Tensor Packed(const Tensor& codes, const Scales& scales);

// The way back, for a row-major tensor of any rank whose last axis holds whole blocks. The scales have the same axes,
// and are absent unless the blocks hold them.
std::pair<Tensor, Tensor> UnpackedCodes(const Tensor& stored, const Encoding& encoding);

uint64_t HashScales(const Scales& scales, uint64_t seed);

}  // namespace attnfuzz
