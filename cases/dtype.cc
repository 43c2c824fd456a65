#include "cases/dtype.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>

#include "base/words.h"

namespace attnfuzz {
namespace {

template <typename T>
T Read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
void Write(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

// Rounding to odd first makes the second rounding, to a 16-bit type, give what a single one would.
float RoundToOdd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || !std::isfinite(nearest)) return nearest;
  const uint32_t truncated = std::bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(value));
  return std::bit_cast<float>(truncated | 1);
}

}  // namespace

std::string_view Name(DType dtype) { return kDTypeNames[static_cast<int>(dtype)].own; }

std::optional<DType> ParseDType(std::string_view text) {
  const std::string lower = Lowercase(Trim(text)), word = lower.substr(lower.rfind('.') + 1);
  for (const DTypeNames& names : kDTypeNames) {
    if (word == names.own || word == names.numpy || std::ranges::count(Split(names.others, " "), word) > 0)
      return static_cast<DType>(&names - kDTypeNames);
  }
  return std::nullopt;
}

double Load(DType dtype, const void* address) {
  switch (dtype) {
    case DType::kF32: return Read<float>(address);
    case DType::kF16: return F16ToFloat(Read<uint16_t>(address));
    case DType::kBF16: return Bf16ToFloat(Read<uint16_t>(address));
    case DType::kF64: return Read<double>(address);
    case DType::kBool: return Read<uint8_t>(address) != 0;
    case DType::kI32: return Read<int32_t>(address);
    case DType::kI64: return static_cast<double>(Read<int64_t>(address));
    case DType::kU16: return Read<uint16_t>(address);
  }
  return 0;
}

void Store(DType dtype, void* address, double value) {
  switch (dtype) {
    case DType::kF32: return Write(address, static_cast<float>(value));
    case DType::kF16: return Write(address, FloatToF16(RoundToOdd(value)));
    case DType::kBF16: return Write(address, FloatToBf16(RoundToOdd(value)));
    case DType::kF64: return Write(address, value);
    case DType::kBool: return Write<uint8_t>(address, value != 0);
    case DType::kI32: return Write(address, static_cast<int32_t>(value));
    case DType::kI64: return Write(address, static_cast<int64_t>(value));
    case DType::kU16: return Write(address, static_cast<uint16_t>(value));
  }
}

double RoundTo(DType dtype, double value) {
  uint64_t bits = 0;
  Store(dtype, &bits, value);
  return Load(dtype, &bits);
}

}  // namespace attnfuzz
