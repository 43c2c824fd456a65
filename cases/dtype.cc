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

double ByteValue(DType dtype, int byte) {
  if (dtype == DType::kI8) return static_cast<int8_t>(byte);
  if (dtype == DType::kU8) return byte;
  if (dtype == DType::kE5M2) return F16ToFloat(static_cast<uint16_t>(byte << 8));
  if (dtype == DType::kE8M0) return byte == 0xFF ? kNan : std::ldexp(1.0, byte - 127);
  // Its bits in those of an f16 leave the exponent 8 too low. It has no infinity.
  return (byte & 0x7F) == 0x7F ? kNan
                               : 256 * F16ToFloat(static_cast<uint16_t>((byte & 0x80) << 8 | (byte & 0x7F) << 7));
}

}  // namespace

const std::array<double, 256>& ByteValues(DType dtype) {
  constexpr auto kFirst = static_cast<size_t>(DType::kI8);
  static const auto kTables = [] {
    std::array<std::array<double, 256>, std::size(kDTypeNames) - kFirst> tables;
    for (size_t type = 0; type < tables.size(); ++type)
      for (int byte = 0; byte < 256; ++byte) tables[type][byte] = ByteValue(static_cast<DType>(kFirst + type), byte);
    return tables;
  }();
  return kTables.at(static_cast<size_t>(dtype) - kFirst);
}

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
    default: return ByteValues(dtype)[Read<uint8_t>(address)];
  }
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
    case DType::kI8:
    case DType::kU8: return Write(address, static_cast<uint8_t>(static_cast<int32_t>(value)));
    case DType::kE4M3: return Write(address, FloatToE4M3(RoundToOdd(value)));
    case DType::kE5M2: return Write(address, FloatToE5M2(RoundToOdd(value)));
    case DType::kE8M0:  // It rounds down, as the scales of microscaling formats do.
      return Write(address, static_cast<uint8_t>(std::bit_cast<uint32_t>(RoundToOdd(value)) >> 23));
  }
}

double WithinRange(DType dtype, double value) {
  const double most = dtype == DType::kF16    ? 65504
                      : dtype == DType::kBF16 ? Bf16ToFloat(0x7F7F)
                                              : std::numeric_limits<float>::max();
  return std::isfinite(value) ? std::clamp(value, -most, most) : value;
}

double RoundTo(DType dtype, double value) {
  uint64_t bits = 0;
  Store(dtype, &bits, value);
  return Load(dtype, &bits);
}

}  // namespace attnfuzz
