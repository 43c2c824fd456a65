// The parameter of the kernels that split the keys.
#pragma once

#include <algorithm>
#include <charconv>
#include <optional>
#include <string_view>

#include "attnfuzz_plugin.h"

namespace attnfuzz::kernel {

inline constexpr char kBadSplits[] = "num_splits must be a whole number from 0 to 128";

// Nothing if it breaks that rule. A num_splits of 0, the default, chooses by the number of keys.
inline std::optional<int64_t> ReadSplits(const attnfuzz_call* call) {
  const char* param = attnfuzz_find_param(call, "num_splits");
  const std::string_view text = param != nullptr ? param : "0";
  int64_t splits = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, splits).ptr != end || splits < 0 || splits > 128) return std::nullopt;
  return splits != 0 ? splits : std::clamp<int64_t>(call->options->max_kv_len / 256, 2, 16);
}

}  // namespace attnfuzz::kernel
