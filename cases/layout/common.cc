#include <algorithm>
#include <cstring>

#include "cases/layout/forms.h"

namespace attnfuzz {
namespace {

template <typename Bits>
void FillAs(const Tensor& tensor, const void* bits) {
  Bits value;
  std::memcpy(&value, bits, sizeof value);
  const int last = tensor.rank - 1;
  const Tensor rows = tensor.Transposed(last, kMaxRank - 1);
  const int64_t width = rows.shape[3], stride = rows.strides[3];
  for (int64_t a = 0; a < rows.shape[0]; ++a) {
    for (int64_t b = 0; b < rows.shape[1]; ++b) {
      for (int64_t c = 0; c < rows.shape[2]; ++c) {
        auto* row = reinterpret_cast<Bits*>(rows.At(a, b, c));
        for (int64_t d = 0; d < width; ++d) row[d * stride] = value;
      }
    }
  }
}

}  // namespace

void FillBits(const Tensor& tensor, const void* bits) {
  const int64_t size = SizeOf(tensor.dtype);
  if (tensor.Count() > 0) (size == 1 ? FillAs<uint8_t> : size == 2 ? FillAs<uint16_t> : FillAs<uint32_t>)(tensor, bits);
}

void FillUnused(const Tensor& tensor, const Unused& unused) {
  if (unused.size == SizeOf(tensor.dtype) || tensor.Count() == 0) return FillBits(tensor, unused.bytes.data());
  const Tensor rows = tensor.Transposed(tensor.rank - 1, kMaxRank - 1);
  Tensor row = Tensor::Uninitialized(DType::kU8, {1, 1, 1, rows.shape[3]});
  for (int64_t n = 0; n < rows.shape[3]; ++n) row.data[n] = unused.bytes[n % unused.size];
  for (int axis = 0; axis < kMaxRank - 1; ++axis) row = row.Expanded(axis, rows.shape[axis]);
  Copy(row, rows);
}

void CopySequences(const Tensor& from, const std::vector<int64_t>& lengths, const Tensor& to, const Unused& unused) {
  const Tensor source = from.Slice(0, 0, to.shape[0]).Slice(1, 0, to.shape[1]);
  const auto copy = [&](const Tensor& rows, const Tensor& target, int64_t length) {
    length = std::min(length, target.shape[2]);
    Copy(rows.Slice(2, 0, length), target.Slice(2, 0, length));
    FillUnused(target.Slice(2, length, target.shape[2] - length), unused);
  };
  if (lengths.empty()) return copy(source, to, from.shape[2]);
  for (int64_t b = 0; b < to.shape[0]; ++b) copy(source.Slice(0, b, 1), to.Slice(0, b, 1), lengths[b]);
}

std::vector<int> AxisOrder(Layout layout) {
  return layout == Layout::kBHSD ? std::vector{0, 1, 2, 3} : std::vector{0, 2, 1, 3};
}

void AddIndices(Frame& frame, const char* name, std::vector<int64_t> values, const std::vector<int64_t>& shape) {
  const Frame::SlotLayout slot{name, DType::kI32, shape.empty() ? std::vector{std::ssize(values)} : shape};
  frame.Add(slot, [values = std::move(values)](const Tensor& to) {
    std::ranges::transform(values, reinterpret_cast<int32_t*>(to.data),
                           [](int64_t x) { return static_cast<int32_t>(x); });
  });
}

std::vector<int64_t> QueryLengths(const Attention& attention) {
  return attention.q_lens.empty() ? std::vector(attention.batch(), attention.q.shape[2]) : attention.q_lens;
}

std::vector<int64_t> KeyLengths(const Attention& attention) {
  return attention.kv_lens.empty() ? std::vector(attention.batch(), attention.k.shape[2]) : attention.kv_lens;
}

void AddMask(Frame& frame) {
  const Attention& a = frame.call().attention;
  const Storage& storage = frame.call().storage;
  if (!a.mask) return;
  Frame::SlotLayout slot{"mask", a.mask.dtype, a.mask.Shape(), {}, storage.mask};
  if (storage.mask_expand) slot.expanded = {a.batch(), a.q_heads(), a.q.shape[2], a.k.shape[2]};
  frame.Add(slot, [&](const Tensor& to) {
    if (to.Count() > 0) Copy(a.mask, to);
  });
}

void AddOptionTensors(Frame& frame) {
  const Attention& a = frame.call().attention;
  for (const auto& [name, member] : kOptionTensors) {
    const Tensor& tensor = a.*member;
    if (tensor) frame.Add({name, tensor.dtype, tensor.Shape()}, [&tensor](const Tensor& to) { Copy(tensor, to); });
  }
}

void AddSharedScales(Frame& frame) {
  const Attention& a = frame.call().attention;
  for (const OperandMembers& operand : kOperands) {
    const Scales& scales = a.*operand.scales;
    if (scales && scales.encoding().has_global_scale) {
      frame.Add({std::string(operand.name) + "_global_scale", DType::kF32, {1}},
                [&](const Tensor& to) { Store(DType::kF32, to.data, scales.global); });
    }
    if (!scales || scales.IsPerToken()) continue;
    const int64_t group = (a.*operand.values).shape[1] / std::max<int64_t>(a.kv_heads(), 1);
    const auto shape = scales.per == ScalesPer::kHead ? std::vector{a.batch(), a.kv_heads()} : std::vector<int64_t>{1};
    frame.Add({std::string(operand.name) + "_descale", DType::kF32, shape}, [&scales, group](const Tensor& to) {
      for (int64_t b = 0; b < to.shape[0]; ++b)
        for (int64_t h = 0; h < to.shape[1]; ++h) Store(DType::kF32, to.At(b, h), scales.values.Get(b, h * group));
    });
  }
}

void AddBatchedQueries(Frame& frame) {
  const Attention& a = frame.call().attention;
  const Storage& storage = frame.call().storage;
  const std::vector<int> order = AxisOrder(storage.layout);
  for (const Plane& plane : QueryPlanes(frame.call())) {
    frame.Add({plane.name, plane.values.dtype, plane.values.Shape(), order, plane.placement},
              [&a, plane](const Tensor& to) { CopySequences(plane.values, a.q_lens, to, plane.unused); });
  }
  AddMask(frame);
  for (const Output& output : kForwardOutputs) {
    Frame::SlotLayout slot{output.name, output.dtype.value_or(a.dtype()), a.Shape(output)};
    if (output.has_channels) std::tie(slot.order, slot.placement) = std::pair(order, storage.out);
    frame.Add(slot);
  }
}

}  // namespace attnfuzz
