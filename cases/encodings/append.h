// An append to a quantized cache. The kernel gets the new tokens unquantized, and may round them in more than one way.
// So its codes are checked, and then they are the ones that its output is judged against.
#pragma once

#include <optional>
#include <string>

#include "cases/attention.h"

namespace attnfuzz {

// What a kernel wrote for the new tokens of K and of V, [B, Hkv, Sq, D].
struct Appended {
  Operand k, v;
};

// The last `count` tokens of each sequence.
Tensor LastTokens(const Attention& attention, const Tensor& tensor, int64_t count);

// A copy with others in their place.
Tensor WithLastTokens(const Attention& attention, const Tensor& tensor, const Tensor& tokens);

// Likewise for K and V. The tensors that `attention` had stay as they are.
void ReplaceLastTokens(Attention& attention, const Appended& appended);

// How far a code may be from a value over its scale, besides half a step.
struct AppendRule {
  AppendRule(const Scales& scales, DType dtype);

  // A kernel may divide in the type of the new tokens.
  double unit, tiny;
  // It may divide by its own scale before it rounds that, and saturate it. These are 0 for a scale that it is given.
  double scale_unit = 0, scale_tiny = 0, largest_scale = 0;
  // Its own scale may be up to kMostHeadroom times what it needs, or this.
  double scale_floor = 0;
  static constexpr double kMostHeadroom = 4;
};

// What is wrong with the codes or scales that a kernel made of `given`, if anything. `name` is the cache's.
std::optional<std::string> AppendFault(const Attention& attention, const std::string& name, const Tensor& given,
                                       const Operand& written);

}  // namespace attnfuzz
