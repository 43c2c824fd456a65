// The codes and scales of a recording. Each function throws InputError.
#pragma once

#include <functional>

#include "cases/call.h"
#include "recordings/contents.h"

namespace attnfuzz {

// Gives the scales their own names. Those of a tensor that holds no codes must be 1, and are dropped.
void NameScales(Arrays& arrays, std::vector<std::string>& ignored);

// Gives each code a byte of its own type, and each scale a tensor, before any tensor has axes with a meaning. The
// metadata kv_dtype and dtype then say what the types have shown.
void UnpackArrays(Arrays& arrays);

// How a file holds one of Q, K and V.
struct Arrangement {
  std::vector<int64_t> rows;  // Its axes but for the channels, with an axis for the heads.
  int heads_axis;
  std::function<Tensor(const Tensor&)> arrange;  // From those axes and channels to [B, H, S, channels].
};

// The scales of `codes`, which is [B, H, S, D] by now, or none if it holds no codes. `operand` is q, k or v, and the
// scales' name ends in `ending`. The heads of q may share theirs as they share `kv_heads`.
Scales ReadScales(Contents& contents, const std::string& operand, const Tensor& codes, int64_t kv_heads,
                  const Arrangement& arrangement, const std::string& ending = "");

inline void ReadKeyScales(Contents& contents, Attention& a, const Arrangement& arrangement) {
  a.k_scales = ReadScales(contents, "k", a.k, a.kv_heads(), arrangement);
  a.v_scales = ReadScales(contents, "v", a.v, a.kv_heads(), arrangement);
}

// Adds a dense call's tensors in the way that a file holds them.
void AddOperands(const Attention& attention, Arrays& arrays);

}  // namespace attnfuzz
