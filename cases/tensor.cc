#include "cases/tensor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/errors.h"
#include "base/limits.h"

namespace attnfuzz {
namespace {

Tensor Allocate(DType dtype, const std::vector<int64_t>& shape, bool zeroed) {
  Tensor tensor{.dtype = dtype, .rank = static_cast<int>(shape.size())};
  if (shape.empty() || shape.size() > kMaxRank) throw InternalError("a tensor needs 1 to 4 axes");
  int64_t span = 1;  // Counts an empty axis as 1, so that the strides stay meaningful and cannot overflow.
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = span;
    if (shape[axis] < 0 || shape[axis] > limits::kTensorBytes / SizeOf(dtype) / span)
      throw InputError("a tensor of shape [{}] is past the limit of 8 GiB", fmt::join(shape, ", "));
    span *= std::max<int64_t>(shape[axis], 1);
  }
  const size_t bytes = std::max<int64_t>(tensor.Count() * SizeOf(dtype), 1);
  void* memory = zeroed ? std::calloc(bytes, 1) : std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  tensor.owner.reset(memory, std::free);
  tensor.data = static_cast<std::byte*>(memory);
  return tensor;
}

// Merges trailing axes that lie end to end in both tensors, so that the innermost loop is as long as it can be.
void MergeRows(Tensor& a, Tensor& b) {
  const int last = a.rank - 1;
  for (int axis = last - 1; axis >= 0; --axis) {
    if (a.shape[axis] == 1) continue;
    if (a.shape[last] == 1) {
      a.strides[last] = a.strides[axis];
      b.strides[last] = b.strides[axis];
    }
    if (a.strides[axis] != a.shape[last] * a.strides[last] || b.strides[axis] != a.shape[last] * b.strides[last]) break;
    a.shape[last] *= std::exchange(a.shape[axis], 1);
  }
  b.shape = a.shape;
  a = a.Transposed(last, kMaxRank - 1);
  b = b.Transposed(last, kMaxRank - 1);
}

template <size_t kSize>
void CopyStrided(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_stride * kSize, from + i * from_stride * kSize, kSize);
}

void CopyRow(const Tensor& from, const std::byte* source, const Tensor& to, std::byte* target) {
  const int64_t count = from.shape[3], size = SizeOf(from.dtype);
  if (from.dtype != to.dtype) {
    for (int64_t i = 0; i < count; ++i) {
      Store(to.dtype, target + i * to.strides[3] * SizeOf(to.dtype),
            Load(from.dtype, source + i * from.strides[3] * size));
    }
  } else if (from.strides[3] == 1 && to.strides[3] == 1) {
    std::memcpy(target, source, count * size);
  } else {
    const auto copy = size == 1   ? CopyStrided<1>
                      : size == 2 ? CopyStrided<2>
                      : size == 4 ? CopyStrided<4>
                                  : CopyStrided<8>;
    copy(source, from.strides[3], target, to.strides[3], count);
  }
}

bool IsRowMajor(const Tensor& tensor) {
  int64_t span = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != span) return false;
    span *= tensor.shape[axis];
  }
  return true;
}

}  // namespace

Tensor Tensor::Zeros(DType dtype, const std::vector<int64_t>& shape) { return Allocate(dtype, shape, true); }

Tensor Tensor::Uninitialized(DType dtype, const std::vector<int64_t>& shape) { return Allocate(dtype, shape, false); }

std::string Tensor::ShapeText() const { return fmt::format("[{}]", fmt::join(Shape(), ", ")); }

Tensor Tensor::Slice(int axis, int64_t begin, int64_t count) const {
  Tensor view = *this;
  if (count > 0 && Count() > 0) view.data += begin * strides[axis] * SizeOf(dtype);
  view.shape[axis] = count;
  return view;
}

Tensor Tensor::Transposed(int axis, int other) const {
  Tensor view = *this;
  std::swap(view.shape[axis], view.shape[other]);
  std::swap(view.strides[axis], view.strides[other]);
  view.rank = std::max({rank, axis + 1, other + 1});
  return view;
}

Tensor Tensor::Expanded(int axis, int64_t count) const {
  Tensor view = *this;
  if (shape[axis] == 1 && count != 1) {
    view.shape[axis] = count;
    view.strides[axis] = 0;
  }
  return view;
}

Tensor Tensor::As(DType target) const {
  Tensor copy = Uninitialized(target, Shape());
  Copy(*this, copy);
  return copy;
}

void Copy(const Tensor& from, const Tensor& to) {
  if (from.shape != to.shape) throw InternalError("copying {} to {}", from.ShapeText(), to.ShapeText());
  if (from.Count() == 0) return;
  Tensor source = from, target = to;
  source.rank = target.rank = std::max(from.rank, to.rank);
  MergeRows(source, target);
  for (int64_t a = 0; a < source.shape[0]; ++a) {
    for (int64_t b = 0; b < source.shape[1]; ++b) {
      for (int64_t c = 0; c < source.shape[2]; ++c) CopyRow(source, source.At(a, b, c), target, target.At(a, b, c));
    }
  }
}

uint64_t HashElements(const Tensor& tensor, uint64_t seed) {
  if (!tensor) return seed;
  const Tensor dense = IsRowMajor(tensor) ? tensor : tensor.As(tensor.dtype);
  return HashBytes(dense.data, dense.Count() * SizeOf(dense.dtype), seed);
}

}  // namespace attnfuzz
