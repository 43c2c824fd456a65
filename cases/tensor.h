#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "cases/dtype.h"

namespace attnfuzz {

inline constexpr int kMaxRank = 4;

// A strided view that shares ownership of its memory, if that has an owner. Copies are views of the same numbers.
// Axes past the rank have size 1 and stride 0, so every tensor can be indexed with four coordinates.
struct Tensor {
  DType dtype = DType::kF32;
  int rank = 0;  // 0 for an absent tensor.
  std::array<int64_t, kMaxRank> shape{1, 1, 1, 1};
  std::array<int64_t, kMaxRank> strides{};  // In elements.
  std::byte* data = nullptr;
  std::shared_ptr<void> owner;

  // Row-major tensors. Both throw InputError past limits::kTensorBytes, before they allocate.
  static Tensor Zeros(DType dtype, const std::vector<int64_t>& shape);
  static Tensor Uninitialized(DType dtype, const std::vector<int64_t>& shape);

  explicit operator bool() const { return rank != 0; }
  int64_t Count() const { return shape[0] * shape[1] * shape[2] * shape[3]; }
  std::vector<int64_t> Shape() const { return {shape.begin(), shape.begin() + rank}; }
  std::string ShapeText() const;  // "[2, 8, 512, 64]"

  std::byte* At(int64_t a, int64_t b = 0, int64_t c = 0, int64_t d = 0) const {
    return data + (a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3]) * SizeOf(dtype);
  }
  double Get(int64_t a, int64_t b = 0, int64_t c = 0, int64_t d = 0) const { return Load(dtype, At(a, b, c, d)); }

  // Views.
  Tensor Slice(int axis, int64_t begin, int64_t count) const;
  Tensor Transposed(int axis, int other) const;
  Tensor Expanded(int axis, int64_t count) const;  // An axis of size 1 repeated by stride 0.

  // A row-major copy in `dtype`.
  Tensor As(DType dtype) const;
};

// Copies between tensors of one shape, converting the type if it differs.
void Copy(const Tensor& from, const Tensor& to);

// Continues a hash with the bits of the elements in row-major order. Strides do not affect it.
uint64_t HashElements(const Tensor& tensor, uint64_t seed = 0);

uint64_t HashBytes(const void* data, size_t size, uint64_t seed = 0);

}  // namespace attnfuzz
