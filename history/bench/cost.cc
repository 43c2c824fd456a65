#include "history/bench/cost.h"

#include <algorithm>
#include <vector>

namespace attnfuzz {
namespace {

// Counts the visible scores of one head, and marks their keys.
int64_t CountVisible(const Attention& attention, int64_t b, int64_t h, std::vector<char>& seen) {
  std::vector<double> bias(seen.size());
  int64_t scores = 0;
  for (int64_t i = 0; i < attention.QLen(b); ++i) {
    const KeyRange keys = attention.Band(b, i);
    attention.Bias(b, h, i, keys, bias.data());
    for (int64_t j = keys.begin; j < keys.end; ++j) {
      if (bias[j - keys.begin] != -HUGE_VAL) {
        ++scores;
        seen[j] = 1;
      }
    }
  }
  return scores;
}

}  // namespace

Cost CostOf(const Attention& attention) {
  int64_t scores = 0, rows = 0;
  for (int64_t b = 0; b < attention.batch() && attention.q_heads() > 0; ++b) {
    const int64_t group = attention.q_heads() / attention.kv_heads();
    for (int64_t first = 0; first < attention.q_heads(); first += group) {
      std::vector<char> seen(attention.KvLen(b));
      for (int64_t h = first; h < first + group; ++h) scores += CountVisible(attention, b, h, seen);
      rows += group * attention.QLen(b) + std::ranges::count(seen, 1);
    }
  }
  const int64_t width = attention.head_dim() + attention.v_dim();
  const int64_t mask = attention.mask ? attention.mask.Count() * SizeOf(attention.mask.dtype) : 0;
  return {2 * static_cast<double>(scores) * static_cast<double>(width),
          static_cast<double>(rows * width * SizeOf(attention.dtype()) + mask)};
}

}  // namespace attnfuzz
