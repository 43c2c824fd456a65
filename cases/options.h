// What a call asks for besides its tensors. Each member has a row in recipe/option_fields.cc, from which text, files,
// workers and the search learn of it.
#pragma once

#include <cstdint>
#include <optional>

namespace attnfuzz {

// Where query i sits among the keys: at key i (top left), or at key i + kv_len - q_len (bottom right).
// The values are those of attnfuzz_causal in the C ABI.
enum class Causal : int32_t { kNone, kTopLeft, kBottomRight };

struct Options {
  Causal causal = Causal::kNone;
  std::optional<float> scale;  // Absent: the kernel is left to its default, 1/sqrt(D).
  // A query at key position c sees keys c - window_left to c + window_right. -1 leaves a side open.
  int64_t window_left = -1, window_right = -1;
  Causal window_align = Causal::kBottomRight;  // Places the queries where `causal` is kNone.
  int64_t chunk = 0;  // A query at key position c sees only the keys j with j / chunk = c / chunk. 0 is none.
  float softcap = 0;  // Makes each scaled dot x into softcap * tanh(x / softcap), before the mask. 0 is none.

  bool HasWindow() const { return window_left >= 0 || window_right >= 0; }
  Causal Alignment() const { return causal == Causal::kNone ? window_align : causal; }
  bool operator==(const Options&) const = default;
};

}  // namespace attnfuzz
