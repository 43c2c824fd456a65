#include "recordings/contents.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/words.h"
#include "cases/recipe/fields.h"

namespace attnfuzz {
namespace {

// Integers hold the bits of a 16-bit type, signed or not. `tensor` is row-major.
Tensor FromBits(const std::string& name, const Tensor& tensor, DType dtype) {
  Tensor floats = Tensor::Uninitialized(dtype, tensor.Shape());
  for (int64_t n = 0; n < tensor.Count(); ++n) {
    const double bits = Load(tensor.dtype, tensor.data + n * SizeOf(tensor.dtype));
    if (bits < -0x8000 || bits > 0xFFFF)
      throw InputError("{} holds {}, which is not the bits of a {}", name, bits, Name(dtype));
    reinterpret_cast<uint16_t*>(floats.data)[n] = static_cast<uint16_t>(static_cast<int32_t>(bits));
  }
  return floats;
}

}  // namespace

Tensor Narrowed(const std::string& name, const Tensor& tensor, DType dtype, std::string_view setting) {
  for (int64_t n = 0; n < tensor.Count(); ++n) {
    const double value = Load(tensor.dtype, tensor.data + n * SizeOf(tensor.dtype));
    if (IsInteger(dtype) ? std::fabs(value) < 256 && RoundTo(dtype, value) == value
                         : RoundTo(dtype, value) == value || std::isnan(value))
      continue;
    throw InputError("{3} is {0}, but {1} holds {2}, which is no {0}; record the inputs as the kernel got them",
                     Name(dtype), name, value, setting);
  }
  return tensor.As(dtype);
}

Contents::Contents(Arrays arrays) : arrays_(std::move(arrays)) {
  const std::optional<double> setting = Setting("dtype");
  if (!setting) return;
  const auto dtype = static_cast<DType>(*setting);
  for (auto& [name, tensor] : arrays_.tensors) {
    const bool exact = name.size() == 1 || name.find("_cache") == 1 || name == "dout",
               result = FindOutput(name).has_value();
    const bool integers = tensor.dtype == DType::kU16 || tensor.dtype == DType::kI32;
    if (integers && SizeOf(dtype) == 2 && (exact || result || (name == "mask" && tensor.dtype == DType::kU16))) {
      tensor = FromBits(name, tensor, dtype);
    } else if (exact && IsFloat(tensor.dtype) && tensor.dtype != dtype) {
      tensor = Narrowed(name, tensor, dtype, "dtype");
    }
  }
}

std::optional<std::string> Contents::Text(const std::string& name) const {
  const auto found = arrays_.metadata.find(name);
  return found == arrays_.metadata.end() ? std::nullopt : std::optional(found->second);
}

std::optional<double> Contents::Setting(const std::string& name) const {
  const std::string text = Text(name).value_or(""), lower = Lowercase(text);
  if (lower.empty() || lower == "none" || lower == "null" || lower == "default") return std::nullopt;
  return GetField(name).Parse(text);
}

const Tensor& Contents::Get(const std::string& name) {
  if (!Has(name)) {
    std::vector<std::string> names;
    for (const auto& entry : arrays_.tensors) names.push_back(entry.first);
    throw InputError("the tensor '{}' is missing (found: {}){}", name, names.empty() ? "none" : Join(names, ", "),
                     name == "out" ? "; add the kernel's output, or name its file with --output" : "");
  }
  used_.insert(name);
  return arrays_.tensors.at(name);
}

Tensor Contents::Shaped(const std::string& name, const std::vector<int64_t>& shape, std::string_view axes) {
  const Tensor& tensor = Get(name);
  const auto fits = [](int64_t found, int64_t wanted) { return wanted == kAnySize || found == wanted; };
  if (std::ranges::equal(tensor.Shape(), shape, fits)) return tensor;
  std::vector<std::string> sizes;
  for (const int64_t size : shape) sizes.push_back(size == kAnySize ? "any" : std::to_string(size));
  throw InputError("{} has shape {}, but {} should be [{}]", name, tensor.ShapeText(), axes, fmt::join(sizes, ", "));
}

std::vector<int64_t> Contents::Indices(const std::string& name, int64_t count, int64_t most, std::string_view limit) {
  const Tensor tensor = Shaped(name, {count}, name.starts_with("cu_") ? "[B + 1]" : "[B]");
  CheckIntegers(name, tensor);
  std::vector<int64_t> values;
  for (int64_t n = 0; n < tensor.Count(); ++n) {
    if (tensor.Get(n) < 0 || tensor.Get(n) > static_cast<double>(most))
      throw InputError("{}[{}] is {}, but should be from 0 to {}, {}", name, n, tensor.Get(n), most, limit);
    values.push_back(static_cast<int64_t>(tensor.Get(n)));
  }
  return values;
}

void Contents::CheckAllUsed(std::string_view form) const {
  for (const auto& [name, tensor] : arrays_.tensors)
    if (!used_.contains(name)) throw InputError("a recording of form {} takes no tensor '{}'", form, name);
}

void CheckIntegers(const std::string& name, const Tensor& tensor) {
  if (!IsInteger(tensor.dtype)) throw InputError("{} must hold integers, not {}", name, Name(tensor.dtype));
}

}  // namespace attnfuzz
