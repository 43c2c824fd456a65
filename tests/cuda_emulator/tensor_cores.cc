// ldmatrix and mma, with the fragments of the PTX ISA.
//
// One register of each lane holds an 8 x 8 matrix of 16-bit elements: lane 4r + c has elements 2c and 2c + 1 of row r,
// the first in the low half. A, 16 x 16, is four of these: top left, bottom left, top right, bottom right. B, 16 x 8,
// is two, each transposed: k below 8, then the rest. Of the sums, 16 x 8, lane 4r + c has columns 2c and 2c + 1 of row
// r, then those of row r + 8.
#include <algorithm>
#include <bit>
#include <cmath>

#include "cases/dtype.h"
#include "tests/cuda_emulator/device.h"

namespace attnfuzz::emulator {
namespace {

struct Load {
  uint32_t* matrices;
  const uint16_t* row;
};

struct Product {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];
};

void RequireWholeWarp(void* const lanes[32]) {
  if (std::count(lanes, lanes + 32, nullptr) != 0) Trap(cudaErrorLaunchFailure, "ldmatrix and mma need all 32 lanes");
}

// Lane 8m + r gives the address of row r of matrix m.
template <bool kTranspose>
void LoadStep(void* const lanes[32]) {
  RequireWholeWarp(lanes);
  for (int m = 0; m < 4; ++m) {
    const auto at = [&](int row, int column) -> uint32_t {
      return static_cast<Load*>(lanes[8 * m + (kTranspose ? column : row)])->row[kTranspose ? row : column];
    };
    for (int lane = 0; lane < 32; ++lane) {
      static_cast<Load*>(lanes[lane])->matrices[m] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

// Tensor cores multiply exactly and truncate the sum.
float Truncate(double sum) {
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(sum) & ~((uint64_t{1} << 29) - 1)));
}

template <float (*kWiden)(uint16_t)>
void ProductStep(void* const lanes[32]) {
  RequireWholeWarp(lanes);
  uint16_t a_bits[16 * 16], b_bits[16 * 8];
  for (int lane = 0; lane < 32; ++lane) {
    const auto& own = *static_cast<Product*>(lanes[lane]);
    for (int half = 0; half < 2; ++half) {
      const int r = lane / 4, c = lane % 4 * 2 + half;
      for (int m = 0; m < 4; ++m) a_bits[(r + m % 2 * 8) * 16 + c + m / 2 * 8] = own.a[m] >> 16 * half;
      for (int m = 0; m < 2; ++m) b_bits[(c + m * 8) * 8 + r] = own.b[m] >> 16 * half;
    }
  }
  double a[16 * 16], b[16 * 8];
  std::ranges::transform(a_bits, a, [](uint16_t bits) { return kWiden(bits); });
  std::ranges::transform(b_bits, b, [](uint16_t bits) { return kWiden(bits); });
  for (int row = 0; row < 16; ++row) {
    double products[8] = {};
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) products[column] += a[row * 16 + k] * b[k * 8 + column];
    }
    for (int column = 0; column < 8; ++column) {
      float& sum = static_cast<Product*>(lanes[row % 8 * 4 + column / 2])->sums[row / 8 * 2 + column % 2];
      sum = Truncate(sum + products[column]);
    }
  }
}

}  // namespace

void LoadMatrices(uint32_t (&matrices)[4], const void* row, bool transpose) {
  CheckSharedChunk(row);
  Load own = {matrices, static_cast<const uint16_t*>(row)};
  Converge(~0U, transpose ? LoadStep<true> : LoadStep<false>, &own);
}

void MultiplyAdd(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool bf16) {
  Product own = {sums, a, {b0, b1}};
  Converge(~0U, bf16 ? ProductStep<Bf16ToFloat> : ProductStep<F16ToFloat>, &own);
}

}  // namespace attnfuzz::emulator
