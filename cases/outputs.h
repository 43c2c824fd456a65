// What a kernel gives back. Frames, recordings, the judge, the database and the emitters all work from this one table.
#pragma once

#include <algorithm>
#include <array>
#include <bitset>

#include "cases/tensor.h"

namespace attnfuzz {

enum OutputId { kOut, kLse };

// Each has a row for each query, [B, H, Sq]. Every kernel writes the first, and the others if it says so.
struct Output {
  OutputId id;
  const char* name;
  bool has_channels;                     // A fourth axis, of V's head size. Such an output follows the call's layout.
  std::optional<DType> dtype;            // By default, that of Q.
  bool is_logarithm = false;             // Of what is 0 in a row that sees no key.
  std::string_view aliases, lookalikes;  // As in recordings/names.h.
};

inline constexpr Output kOutputs[] = {
    {kOut, "out", true, std::nullopt, false, "output", "o result"},
    {kLse, "lse", false, DType::kF32, true, "", "softmax_lse logsumexp"},  // Of each row's sum of exponentials.
};
inline constexpr size_t kOutputCount = std::size(kOutputs);

inline bool IsOutput(std::string_view name) { return std::ranges::count(kOutputs, name, &Output::name) > 0; }

// In any float type and with any strides, or absent. Rows past a sequence's length hold anything.
struct Outputs : std::array<Tensor, kOutputCount> {
  std::shared_ptr<const struct Appended> appended;  // If the kernel has quantized new tokens into its cache.
};
using OutputSet = std::bitset<kOutputCount>;

}  // namespace attnfuzz
