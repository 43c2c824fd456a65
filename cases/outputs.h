// What a kernel gives back. Frames, recordings, the judge, the database and the emitters all work from this one table.
#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <span>

#include "cases/tensor.h"

namespace attnfuzz {

enum OutputId { kOut, kLse, kDq, kDk, kDv, kDsinks };

// Every kernel writes the first, and the others if it says so. A gradient has the shape of its input.
struct Output {
  enum Rows { kByQuery /* [B, H, Sq] */, kByKey /* [B, Hkv, Sk] */, kByHead /* [H] */ };

  OutputId id;
  const char* name;
  Rows rows;
  bool has_channels;                     // A fourth axis. Such an output follows the call's layout.
  std::optional<DType> dtype;            // By default, that of Q.
  bool is_logarithm = false;             // Of what is 0 in a row that sees no key.
  std::string_view aliases, lookalikes;  // As in recordings/names.h.

  int rank() const { return rows == kByHead ? 1 : has_channels ? 4 : 3; }
};

inline constexpr Output kOutputs[] = {
    {kOut, "out", Output::kByQuery, true, std::nullopt, false, "output", "o result"},
    // Of each row's sum of exponentials.
    {kLse, "lse", Output::kByQuery, false, DType::kF32, true, "", "softmax_lse logsumexp"},
    {kDq, "dq", Output::kByQuery, true, std::nullopt, false, "", "grad_q q_grad grad_query"},
    {kDk, "dk", Output::kByKey, true, std::nullopt, false, "", "grad_k k_grad grad_key"},
    {kDv, "dv", Output::kByKey, true, std::nullopt, false, "", "grad_v v_grad grad_value"},
    {kDsinks, "dsinks", Output::kByHead, false, DType::kF32, false, "", "dsink grad_sinks sinks_grad"},
};
inline constexpr std::span kForwardOutputs = std::span(kOutputs).first<kDq>();
inline constexpr std::span kGradients = std::span(kOutputs).subspan<kDq>();
constexpr bool IsGradient(OutputId id) { return id >= kDq; }
inline constexpr size_t kOutputCount = std::size(kOutputs);

inline std::optional<OutputId> FindOutput(std::string_view name) {
  const Output* found = std::ranges::find(kOutputs, name, &Output::name);
  return found == std::end(kOutputs) ? std::nullopt : std::optional(found->id);
}

// The output that a text such as "dq[0,1,2,3] = ..." is about, if it starts with one.
inline std::optional<OutputId> OutputOf(std::string_view detail) {
  return FindOutput(detail.substr(0, detail.find('[')));
}
inline std::optional<OutputId> GradientOf(std::string_view detail) {
  return IsGradient(OutputOf(detail).value_or(kOut)) ? OutputOf(detail) : std::nullopt;
}

// In any float type and with any strides, or absent. Rows past a sequence's length hold anything.
struct Outputs : std::array<Tensor, kOutputCount> {
  std::shared_ptr<const struct Appended> appended;  // If the kernel has quantized new tokens into its cache.
};
using OutputSet = std::bitset<kOutputCount>;
inline constexpr OutputSet kEveryGradient = (1U << kOutputCount) - (1U << kDq);

}  // namespace attnfuzz
