// The verdict on a kernel's gradients.
#pragma once

#include "oracles/verdict.h"

namespace attnfuzz {

// Adds the figures of each gradient in `outputs` to the judgement of the forward pass. Unless that has failed, they
// then decide the verdict. It is a pass only if zeros would fail for one of them, and for each whose answer is not
// zero.
void JudgeGradients(const Attention& attention, const Expected& expected, const Outputs& outputs, EmptyRows padded_rows,
                    bool track_only, Judgement& judgement);

// Calls `visit` with the batch, head and token of each row of a gradient that lies within its sequence.
template <typename Visit>
void ForEachGradientRow(const Attention& attention, const Output& output, Visit visit) {
  const bool by_head = output.rows == Output::kByHead;
  const int64_t heads = by_head ? 1 : output.rows == Output::kByKey ? attention.kv_heads() : attention.q_heads();
  for (int64_t b = 0; attention.Width(output) > 0 && b < (by_head ? attention.q_heads() : attention.batch()); ++b) {
    for (int64_t h = 0; h < heads; ++h)
      for (int64_t token = 0; token < attention.Length(output, b); ++token) visit(b, h, token);
  }
}

// An element's error over its budget: -1 if it has none, and infinite if it has one and is not finite.
double GradientRatio(const ExpectedGradient& expected, const Tensor& got, const std::array<int64_t, 4>& index);

}  // namespace attnfuzz
