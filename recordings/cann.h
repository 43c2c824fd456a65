// The data folder of CANN's flash attention inference example: raw arrays, whose shapes ten arguments give.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/paths.h"
#include "cases/recipe/case.h"
#include "recordings/arrays.h"

namespace attnfuzz {

struct CannArgs {
  int64_t batch = 0, q_len = 0, kv_len = 0, q_heads = 0, kv_heads = 0, head_dim = 0;
  bool varied = false;  // The two lengths are only maxima.
  Causal causal = Causal::kNone;
  DType dtype = DType::kF16;
  bool paged = false;

  // Throws InputError.
  static CannArgs Parse(std::string_view text);
  std::string Text() const;
};

// The inputs, under the names of a recording. Throws InputError.
Arrays ReadCannFolder(const fs::path& folder, const CannArgs& args);

// Adds a raw file as "out" or "lse". Its size tells whether it holds the type of Q or f32. An LSE is [T, H], or else
// [H, T] if `heads_first`.
void AddCannResult(const fs::path& file, std::string_view name, bool heads_first, Arrays& arrays);

// What keeps a case out of a CANN folder, if anything.
std::optional<std::string> CannObstacle(const Case& c);

CannArgs CannArgsOf(const Case& c);

// Writes into a folder that exists. `attention` is that of Expand(c), and `answer` is its exact output and LSE.
void WriteCannFolder(const fs::path& folder, const Case& c, const Attention& attention, const Outputs& answer);

}  // namespace attnfuzz
