// The tensors that a backward pass adds to a Problem.
#pragma once

#include <cstring>

#include "kernels/common/read.h"

namespace attnfuzz::kernel {

// Problem::QueryRow finds the rows of the first two, and Problem::KeyRow those of the next two.
struct Gradients {
  View dout, dq, dk, dv;
  View dsinks;  // Absent without sinks.
};

// Returns the reason to refuse, or null.
inline const char* ReadGradients(const attnfuzz_call& call, const Problem& p, Gradients& g) {
  const std::array<int, 4> axes = p.q_starts != nullptr ? std::array{-1, 1, 0, 2} : std::array{0, 1, 2, 3};
  bool fits = true;
  const auto like = [&](const char* name, const View& other, std::array<int, 4> own_axes) {
    const View view = ViewOf(attnfuzz_find_tensor(&call, name), own_axes);
    fits = fits && view.element_bytes == other.element_bytes && view.dtype == other.dtype &&
           std::memcmp(&view.size, &other.size, sizeof view.size) == 0;
    return view;
  };
  g = {like("dout", p.out, axes), like("dq", p.q, axes), like("dk", p.k, axes), like("dv", p.v, axes),
       like("dsinks", p.sinks, {-1, 0, -1, -1})};
  return fits ? nullptr : "dout or a gradient is missing, or has the wrong type or shape";
}

}  // namespace attnfuzz::kernel
