// What a kernel declares about its arithmetic. docs/verdict.md derives each allowance.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cases/outputs.h"

namespace attnfuzz {

// Roundings beyond the default arithmetic, as bits of an Allowances.
enum Allowance : uint32_t {
  kPrescale = 1,
  kLowScores = 2,
  kTf32 = 4,
  kSplit = 8,
  kRoundedSum = 16,
  kLowLse = 32,
  kLowSums = 64,
  kFastTanh = 128,
  kDequant = 256,
  kFp8Weights = 512,
  kInt8Q = 1024,
};
using Allowances = uint32_t;
inline constexpr Allowances kEveryAllowance = 2047;

// These loosen only calls whose K and V are codes, so a kernel that declares one is as strict as ever on the others.
inline constexpr Allowances kQuantizedAllowances = kDequant | kFp8Weights | kInt8Q;

// The allowances of each output. One that names no output holds for all.
class OutputAllowances {
 public:
  OutputAllowances(Allowances all = 0) { of_.fill(all); }  // NOLINT(google-explicit-constructor)
  OutputAllowances(Allowances allowances, OutputSet outputs) {
    for (size_t id = 0; id < kOutputCount; ++id) of_[id] = outputs[id] ? allowances : 0;
  }

  Allowances operator[](OutputId id) const { return of_[id]; }
  explicit operator bool() const { return *this != OutputAllowances(); }
  OutputAllowances& operator|=(const OutputAllowances& other) {
    for (size_t id = 0; id < kOutputCount; ++id) of_[id] |= other.of_[id];
    return *this;
  }
  OutputAllowances operator|(OutputAllowances other) const { return other |= *this; }
  auto operator<=>(const OutputAllowances&) const = default;

 private:
  std::array<Allowances, kOutputCount> of_;
};

// Names such as split or dv:low-sums, separated by commas. Throws InputError for an unknown one.
OutputAllowances ParseAllowances(std::string_view text);
std::vector<std::string> AllowanceNames(const OutputAllowances& allowances);

// What the output holds in a row with no visible key.
enum class EmptyRows : int32_t { kZero, kNan, kAny };

EmptyRows ParseEmptyRows(std::string_view text);
std::string_view Name(EmptyRows rule);

struct Rules {
  OutputAllowances allow;
  EmptyRows empty_rows = EmptyRows::kZero;
  EmptyRows padded_rows = EmptyRows::kAny;  // Those past a sequence's length.
  bool operator==(const Rules&) const = default;
};

}  // namespace attnfuzz
