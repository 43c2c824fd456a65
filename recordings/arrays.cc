#include "recordings/arrays.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/limits.h"
#include "base/words.h"

namespace attnfuzz {
namespace {

static_assert(std::endian::native == std::endian::little);

std::optional<DType> DecodedType(const ArrayFormat& format) {
  const int64_t size = format.size;
  if (size != 1 && size != 2 && size != 4 && size != 8) return std::nullopt;
  switch (format.kind) {
    case ArrayFormat::kFloat:
      if (size == 1) return DType::kE5M2;
      return size == 2 ? DType::kF16 : size == 4 ? DType::kF32 : DType::kF64;
    case ArrayFormat::kBrainFloat:  // NumPy saves the types that it lacks as bare bytes.
      return size == 2 ? std::optional(DType::kBF16) : size == 1 ? std::optional(DType::kU8) : std::nullopt;
    case ArrayFormat::kBool: return size == 1 ? std::optional(DType::kBool) : std::nullopt;
    case ArrayFormat::kSigned: return size == 1 ? DType::kI8 : size <= 4 ? DType::kI32 : DType::kI64;
    case ArrayFormat::kUnsigned: return size == 1 ? DType::kU8 : size == 2 ? DType::kU16 : DType::kI64;
    case ArrayFormat::kE4M3: return DType::kE4M3;
    case ArrayFormat::kE8M0: return DType::kE8M0;
  }
  return std::nullopt;
}

bool NeedsNoDecoding(const ArrayFormat& format, DType dtype) {
  return format.size == SizeOf(dtype) && !format.big_endian && format.kind != ArrayFormat::kBool;
}

// Puts the bytes of each element in this machine's order, and extends an integer to its wider type.
void DecodeElements(const ArrayFormat& format, std::string_view data, const Tensor& tensor) {
  const int64_t size = format.size, wide = SizeOf(tensor.dtype);
  if (NeedsNoDecoding(format, tensor.dtype)) {
    std::ranges::copy(data, reinterpret_cast<char*>(tensor.data));
    return;
  }
  for (int64_t n = 0; n < tensor.Count(); ++n) {
    std::byte* element = tensor.data + n * wide;
    std::memcpy(element, data.data() + n * size, size);
    if (format.big_endian) std::reverse(element, element + size);
    if (format.kind == ArrayFormat::kBool) *element = std::byte{*element != std::byte{0}};
    const bool negative = format.kind == ArrayFormat::kSigned && element[size - 1] >= std::byte{0x80};
    std::memset(element + size, negative ? 0xFF : 0, wide - size);
  }
}

Tensor Decode(const ArrayFormat& format, DType dtype, std::string_view data, bool borrows) {
  std::vector<int64_t> shape = format.shape.empty() ? std::vector<int64_t>{1} : format.shape;
  if (format.column_major) std::ranges::reverse(shape);
  Tensor tensor = Tensor::Uninitialized(dtype, shape);  // Memory that is never touched costs nothing.
  if (borrows && NeedsNoDecoding(format, dtype) && std::bit_cast<uintptr_t>(data.data()) % format.size == 0) {
    tensor.data = reinterpret_cast<std::byte*>(const_cast<char*>(data.data()));
    tensor.owner.reset();
  } else {
    DecodeElements(format, data, tensor);
  }
  if (!format.column_major) return tensor;
  for (int axis = 0; axis < tensor.rank / 2; ++axis) tensor = tensor.Transposed(axis, tensor.rank - 1 - axis);
  return tensor.As(dtype);
}

}  // namespace

std::string PlainName(std::string_view name) {
  std::string plain = Lowercase(Trim(name));
  std::ranges::replace_if(plain, [](char letter) { return letter == '-' || letter == ' '; }, '_');
  return plain;
}

int64_t ByteCount(const std::vector<int64_t>& shape, int64_t element_size) {
  const bool empty = std::ranges::count(shape, 0) > 0;
  const int64_t limit = empty ? limits::kEmptySpan : limits::kTensorBytes / std::max<int64_t>(element_size, 1);
  int64_t span = 1;
  for (const int64_t size : shape) {
    if (size < 0 || size > limit / span) {
      throw InputError("the shape [{}] is past the limit of {}", Excerpt(Join(shape, ", ")),
                       empty ? "2^24 for the other axes of an empty array" : "8 GiB for an array");
    }
    span *= std::max<int64_t>(size, 1);
  }
  return empty ? 0 : span * element_size;
}

void ArrayFormat::CheckSize(size_t bytes) const {
  const int64_t expected = ByteCount(shape, size);
  if (bytes == static_cast<size_t>(expected)) return;
  throw InputError("it has {} bytes of data, but the shape [{}] of {}-byte elements needs {}", bytes,
                   Excerpt(Join(shape, ", ")), size, expected);
}

void Arrays::Add(std::string_view name, const ArrayFormat& format, std::string_view data) {
  const std::string plain = PlainName(name);
  format.CheckSize(data.size());
  const std::optional<DType> dtype = DecodedType(format);
  if (!dtype) {
    unreadable[plain] = fmt::format("has {}-byte elements of a type that attnfuzz does not read", format.size);
  } else if (format.shape.size() > kMaxRank) {
    unreadable[plain] = fmt::format("has {} axes, and the most is {}", format.shape.size(), kMaxRank);
  } else {
    CheckRoom(static_cast<double>(ByteCount(format.shape, SizeOf(*dtype))) * (format.column_major ? 2 : 1));
    const Tensor tensor = Decode(format, *dtype, data, borrows);
    if (format.shape.empty())
      return AddText(name, *dtype == DType::kBool ? fmt::to_string(tensor.Get(0) != 0) : fmt::to_string(tensor.Get(0)));
    if (!tensors.emplace(plain, tensor).second) throw InputError("two arrays are named '{}'", plain);
  }
}

void Arrays::CheckRoom(double bytes) const {
  for (const auto& [name, tensor] : tensors) bytes += static_cast<double>(tensor.Count() * SizeOf(tensor.dtype));
  CheckMemory("the recording", bytes);
}

void Arrays::AddText(std::string_view name, const std::string& text) {
  const auto [entry, added] = metadata.emplace(PlainName(name), text);
  if (!added && entry->second != text)
    throw InputError("{} is given twice, as '{}' and as '{}'", entry->first, entry->second, text);
}

void Arrays::AddMetadata(const json& object) {
  if (!object.is_object()) throw InputError(R"(the metadata must be a JSON object, such as {"causal":"top_left"})");
  for (const auto& [name, value] : object.items()) {
    if (value.is_null()) continue;
    std::vector<std::string> entries;
    for (const auto& entry : value.is_array() ? value : json::array({value})) entries.push_back(ScalarText(entry));
    AddText(name, Join(entries, ","));
  }
}

void Arrays::AddMetadataText(std::string_view json_text) {
  CheckBytes("the metadata", json_text.size(), limits::kHeaderBytes);
  AddMetadata(Trim(json_text).starts_with('{') ? ParseJson(json_text) : json());
}

}  // namespace attnfuzz
