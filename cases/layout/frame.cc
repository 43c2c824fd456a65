#include "cases/layout/frame.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "cases/layout/forms.h"
#include "cases/layout/shared_buffer.h"

namespace attnfuzz {
namespace {

constexpr int64_t kGuardBytes = 512, kAlignment = 64;
constexpr int kGuardByte = 0xFF;  // A NaN in every float type, and -1 as an index.

int64_t RoundUp(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

// Elements from the first to just past the last.
int64_t Span(const Tensor& tensor) {
  if (tensor.Count() == 0) return 0;
  int64_t span = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) span += (tensor.shape[axis] - 1) * tensor.strides[axis];
  return span;
}

// Sets the strides, and returns the axis that was sent far, or -1.
int SetStrides(Tensor& tensor, std::vector<int> order, Strides style) {
  const int rank = tensor.rank;
  if (order.empty()) {
    order.resize(rank);
    std::iota(order.begin(), order.end(), 0);
  }
  if (style == Strides::kTransposed) std::swap(order[rank - 3], order[rank - 2]);
  int64_t stride = style == Strides::kInner ? 2 : 1;
  for (int n = rank - 1; n >= 0; --n) {
    tensor.strides[order[n]] = stride;
    stride *= std::max<int64_t>(tensor.shape[order[n]], 1);
    if (n == rank - 1) stride += style == Strides::kPadded ? 8 : style == Strides::kPaddedOdd ? 1 : 0;
  }
  const auto axis = std::find_if(order.begin(), order.end() - 1, [&](int a) { return tensor.shape[a] > 1; });
  if (style < Strides::kFar || axis == order.end() - 1 || tensor.Count() == 0) return -1;
  const int64_t reach = int64_t{1} << (style == Strides::kFar ? 31 : 32), steps = tensor.shape[*axis] - 1;
  tensor.strides[*axis] =
      RoundUp(std::max((reach + steps - 1) / steps, tensor.strides[*axis] + 2 * kGuardBytes), kAlignment);
  return *axis;
}

// The view without the repeats of stride-0 axes.
Tensor Distinct(Tensor tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.strides[axis] == 0) tensor.shape[axis] = std::min<int64_t>(tensor.shape[axis], 1);
  }
  return tensor;
}

void Poison(const Tensor& tensor) {
  const uint16_t bits[] = {kPoison, kPoison};
  FillBits(tensor, bits);
}

template <typename Bits>
int64_t FindPoison(const std::byte* data, int64_t count, uint16_t fresh) {
  const auto is_poison = [fresh](Bits bits) {
    return static_cast<Bits>(Bits{bits == static_cast<Bits>(kPoison * 0x10001U)} |
                             Bits{bits == static_cast<Bits>(fresh * 0x10001U)});
  };
  const auto* elements = reinterpret_cast<const Bits*>(data);
  Bits any = 0;  // With no early exit, this loop vectorizes.
  for (int64_t i = 0; i < count; ++i) any |= is_poison(elements[i]);
  return any == 0 ? -1 : std::find_if(elements, elements + count, is_poison) - elements;
}

// `tensor` is row-major.
std::optional<std::string> Unwritten(const Attention& attention, const Output& output, const Tensor& tensor) {
  const uint16_t fresh = IsGradient(output.id) && tensor.dtype != DType::kF16 ? kPoison : kFreshPoison;
  for (int64_t b = 0; tensor && tensor.Count() > 0 && b < tensor.shape[0]; ++b) {
    for (int64_t h = 0; h < tensor.shape[1]; ++h) {
      const auto find = SizeOf(tensor.dtype) == 2 ? FindPoison<uint16_t> : FindPoison<uint32_t>;
      const int64_t width = tensor.shape[3], at = find(tensor.At(b, h), attention.Length(output, b) * width, fresh);
      if (at < 0) continue;
      const int64_t index[] = {b, h, at / width, at % width};
      return fmt::format("{}[{}] was left unwritten", output.name, fmt::join(index, index + output.rank(), ","));
    }
  }
  return std::nullopt;
}

// The coordinates of the element at an offset from the first, if one lies there.
std::optional<std::vector<int64_t>> ElementAt(const Tensor& tensor, int64_t offset) {
  std::vector<int64_t> axes(tensor.rank), index(tensor.rank);
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater(), [&](int64_t axis) { return tensor.strides[axis]; });
  for (const int64_t axis : axes) {
    if (tensor.shape[axis] <= 1 || tensor.strides[axis] == 0 || offset < 0) continue;
    index[axis] = std::min(offset / tensor.strides[axis], tensor.shape[axis] - 1);
    offset -= index[axis] * tensor.strides[axis];
  }
  return offset == 0 && tensor.Count() > 0 ? std::optional(index) : std::nullopt;
}

}  // namespace

Frame::Frame(const Call& call) : call_(call) {
  slots_.reserve(24);
  switch (call.storage.form) {
    case Form::kDense:
    case Form::kPadded:
    case Form::kSparse: PlanDense(*this); break;
    case Form::kDecode:
    case Form::kCache: PlanCache(*this); break;
    case Form::kPacked: PlanPacked(*this); break;
    case Form::kPaged: PlanPaged(*this); break;
  }
  AddOptionTensors(*this);
  AddSharedScales(*this);
  if (call.attention.dout) PlanBackward(*this);
}

Slot& Frame::Add(const SlotLayout& layout, Slot::Writer write) {
  if (call_.storage.v_in_k && layout.name.starts_with('v')) {
    const Slot& keys = *Find("k" + layout.name.substr(1));
    return slots_.emplace_back(Slot{.name = layout.name,
                                    .tensor = keys.tensor.Slice(keys.tensor.rank - 1, 0, layout.shape.back()),
                                    .offset = keys.offset,
                                    .write = [](const Tensor&) {}});  // Writing K writes it too.
  }
  Tensor tensor{.dtype = layout.dtype, .rank = static_cast<int>(layout.shape.size())};
  std::ranges::copy(layout.shape, tensor.shape.begin());
  const std::optional<BufferPart> part = PartOf(*this, layout);
  const bool sliced = part && part->pitch > 0, batched = !IsPacked(call_.storage.form);
  const int far =
      SetStrides(tensor, sliced && batched ? AxisOrder(Layout::kBSHD) : layout.order, layout.placement.strides);
  const int64_t size = SizeOf(layout.dtype);
  Slot slot{.name = layout.name,
            .offset = bytes_ + kGuardBytes + layout.placement.offset * size,
            .is_slice = sliced,
            .write = std::move(write)};
  int64_t rest = 0;  // Of the last row, after this tensor's slice.
  if (sliced) {
    rest = part->pitch - std::exchange(tensor.strides[batched ? 2 : 0], part->pitch);
    if (batched) tensor.strides[0] = part->pitch * tensor.shape[2];
  }
  if (part && part->host != nullptr) {
    slot.offset = part->host->offset + part->start * size;
    slot.tensor = tensor;
    return slots_.emplace_back(std::move(slot));
  }

  const auto cover = [&](int64_t first, int64_t span) {
    const int64_t begin = slot.offset + first * size - kGuardBytes,
                  end = begin + (span + rest) * size + 2 * kGuardBytes;
    if (!slot.extents.empty() && begin <= slot.extents.back().begin + slot.extents.back().size) {
      slot.extents.back().size = end - slot.extents.back().begin;
    } else {
      slot.extents.push_back({begin, end - begin});
    }
  };
  if (!layout.used.empty() && tensor.Count() > 0) {
    for (const int64_t index : layout.used) cover(index * tensor.strides[0], Span(tensor.Slice(0, 0, 1)));
  } else if (far >= 0) {
    for (int64_t index = 0; index < tensor.shape[far]; ++index)
      cover(index * tensor.strides[far], Span(tensor.Slice(far, 0, 1)));
  } else {
    cover(0, Span(tensor));
  }
  slot.has_gaps = Span(tensor) + rest != tensor.Count() || !layout.used.empty();
  bytes_ = RoundUp(slot.offset + (Span(tensor) + rest) * size + kGuardBytes, kAlignment);
  for (int axis = 0; axis < std::ssize(layout.expanded); ++axis) tensor = tensor.Expanded(axis, layout.expanded[axis]);
  slot.tensor = tensor;
  return slots_.emplace_back(std::move(slot));
}

const Slot* Frame::Find(std::string_view name) const {
  const auto found = std::ranges::find(slots_, name, &Slot::name);
  return found == slots_.end() ? nullptr : &*found;
}

void Frame::WriteSlot(const Slot& slot) {
  for (const Extent& extent : slot.extents) {
    std::memset(arena_ + extent.begin, kGuardByte, slot.has_gaps ? extent.size : kGuardBytes);
    std::memset(arena_ + extent.begin + extent.size - kGuardBytes, kGuardByte, kGuardBytes);
  }
  slot.write ? slot.write(Distinct(slot.tensor)) : Poison(slot.tensor);
  if (slot.has_own_append) slot.undo(slot.tensor);
}

uint64_t Frame::Hash(const Slot& slot) const {
  uint64_t hash = 0;
  for (const Extent& extent : slot.extents) hash = HashBytes(arena_ + extent.begin, extent.size) + 31 * hash;
  return hash;
}

void Frame::Write(std::byte* arena) {
  arena_ = arena;
  for (Slot& slot : slots_) {
    slot.tensor.data = arena + slot.offset;
    WriteSlot(slot);
  }
  for (Slot& slot : slots_) {
    slot.hash = Hash(slot);  // Of the slices that follow in its buffer too.
    if (slot.undo) slot.undo(slot.tensor);
  }
}

Outputs Frame::Read(OutputSet written) const {
  Outputs outputs;
  for (const Output& output : kOutputs) {
    if (!written[output.id] || !call_.attention.Has(output)) continue;
    Tensor tensor = Find(output.name)->tensor;
    const bool is_packed = IsPacked(call_.storage.form) && output.rows != Output::kByHead;
    if (!is_packed && output.rows == Output::kByKey) tensor = tensor.Slice(2, 0, call_.attention.k.shape[2]);
    outputs[output.id] = is_packed ? Unpack(call_.attention, output, tensor) : tensor.As(tensor.dtype);
  }
  const Storage& storage = call_.storage;
  if (call_.attention.k_scales && storage.form == Form::kCache && storage.invalid == Invalid::kNone)
    outputs.appended = std::make_shared<const Appended>(ReadAppended(*this));
  return outputs;
}

// Finds the change by writing the frame again and comparing.
std::string Frame::FirstChange(const Slot& slot) {
  std::vector<std::vector<std::byte>> found;
  for (const Extent& extent : slot.extents)
    found.emplace_back(arena_ + extent.begin, arena_ + extent.begin + extent.size);
  for (const Slot& other : slots_) WriteSlot(other);
  for (size_t n = 0; n < found.size(); ++n) {
    const auto [was, is] = std::mismatch(found[n].begin(), found[n].end(), arena_ + slot.extents[n].begin);
    if (was == found[n].end()) continue;
    const auto element_of = [&](const Tensor& t) { return is < t.data ? -1 : (is - t.data) / SizeOf(t.dtype); };
    for (const Slot& other : slots_) {
      const auto index =
          &other == &slot || other.extents.empty() ? ElementAt(other.tensor, element_of(other.tensor)) : std::nullopt;
      if (index)
        return fmt::format("{}[{}] {}", other.name, fmt::join(*index, ","),
                           other.undo ? "is wrong after the append" : "was changed");
    }
    const int64_t element = element_of(slot.tensor);
    const char* where = element < 0 ? "before" : element >= Span(slot.tensor) ? "after" : "between the rows of";
    return fmt::format("memory {} {} was changed", where, slot.name);
  }
  return fmt::format("{} was still changing after the call", slot.name);
}

std::optional<Damage> Frame::FindDamage(const Outputs* outputs) {
  for (const Slot& slot : slots_) {
    if (!slot.write) Poison(slot.tensor);
    if (slot.undo && outputs == nullptr) slot.write(slot.tensor);
    if (slot.has_own_append) slot.undo(slot.tensor);
  }
  for (const Slot& slot : slots_)
    if (Hash(slot) != slot.hash) return Damage{FirstChange(slot)};
  if (outputs != nullptr && outputs->appended)
    if (const auto text = AppendFault(call_, *outputs->appended)) return Damage{*text};
  for (size_t id = 0; outputs != nullptr && id < kOutputCount; ++id)
    if (const auto text = Unwritten(call_.attention, kOutputs[id], (*outputs)[id])) return Damage{*text, true};
  return std::nullopt;
}

}  // namespace attnfuzz
