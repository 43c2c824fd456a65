// The working memory of the f64 oracle's backward pass. Each thread keeps its own between calls.
#pragma once

#include <algorithm>
#include <vector>

#include "oracles/block_memory.h"
#include "oracles/gradients/budget.h"

namespace attnfuzz {

// The three matrices that go with a gradient: weights or their sums with an input, their errors, and their tops. The
// last two are in T, the type of the budget's own products.
template <typename T>
struct Triple {
  Triple operator+(int64_t offset) const { return {exact + offset, errors + offset, tops + offset}; }

  double* exact;
  T *errors, *tops;
};

class TripleBuffer {
 public:
  template <typename T>
  Triple<T> Take(int64_t count) {
    return {exact_.Take<double>(count), errors_.Take<T>(count), tops_.Take<T>(count)};
  }

  template <typename T>
  Triple<T> Zeros(int64_t count) {
    const Triple<T> triple = Take<T>(count);
    std::fill_n(triple.exact, count, 0);
    for (T* values : {triple.errors, triple.tops}) std::fill_n(values, count, 0);
    return triple;
  }

  void Trim() {
    for (Buffer* buffer : {&exact_, &errors_, &tops_}) buffer->Trim();
  }

 private:
  Buffer exact_, errors_, tops_;
};

// An input and its magnitudes.
struct InputBuffer {
  Buffer values, magnitudes;
};

struct GradientMemory {
  BlockKeys keys;
  std::vector<KeyRange> chunks;
  Buffer terms;  // Grows with the number of keys.
  Buffer bias, dots, sizes, dp, dp_sizes;
  InputBuffer q, dout, q_columns, dout_columns, rows;
  TripleBuffer weights, dq;
  // dK and dV of a key head, and then those of each part of it that a thread is working on.
  std::vector<std::array<TripleBuffer, 2>> key_sums;
};

GradientMemory& ThreadGradientMemory();

}  // namespace attnfuzz
