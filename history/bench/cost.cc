#include "history/bench/cost.h"

#include <algorithm>
#include <vector>

namespace attnfuzz {
namespace {

// Counts the visible scores of one head, and marks their keys.
int64_t CountVisible(const Attention& attention, int64_t b, int64_t h, std::vector<char>& seen) {
  int64_t scores = 0;
  for (int64_t i = 0; i < attention.QLen(b); ++i) {
    for (const int64_t j : attention.KeysSeen(b, h, i)) {
      ++scores;
      seen[j] = 1;
    }
  }
  return scores;
}

// Of a row, with any scales of its own.
int64_t RowBytes(const Tensor& tensor, const Scales& scales) {
  if (!scales) return tensor.shape[3] * SizeOf(tensor.dtype);
  const Encoding& encoding = scales.encoding();
  const bool apart = scales.IsPerToken() && !encoding.holds_scale;
  return encoding.StoredWidth(tensor.shape[3]) + (apart ? scales.values.shape[3] * SizeOf(encoding.scale) : 0);
}

}  // namespace

Cost CostOf(const Attention& attention) {
  int64_t scores = 0, queries = 0, keys = 0;
  for (int64_t b = 0; b < attention.batch() && attention.q_heads() > 0; ++b) {
    const int64_t group = attention.q_heads() / attention.kv_heads();
    for (int64_t first = 0; first < attention.q_heads(); first += group) {
      std::vector<char> seen(attention.KvLen(b));
      for (int64_t h = first; h < first + group; ++h) scores += CountVisible(attention, b, h, seen);
      queries += group * attention.QLen(b);
      keys += std::ranges::count(seen, 1);
    }
  }
  const int64_t width = attention.head_dim() + attention.v_dim();
  const int64_t mask = attention.mask ? attention.mask.Count() * SizeOf(attention.mask.dtype) : 0;
  const int64_t query_bytes = RowBytes(attention.q, attention.q_scales) + attention.v_dim() * SizeOf(attention.dtype());
  const int64_t key_bytes = RowBytes(attention.k, attention.k_scales) + RowBytes(attention.v, attention.v_scales);
  const double flops = 2 * static_cast<double>(scores) * static_cast<double>(width);
  const auto bytes = static_cast<double>(queries * query_bytes + keys * key_bytes + mask);
  if (!attention.dout) return {flops, bytes};
  // The backward pass has five products, Q.K again among them. It reads all of that again, and a gradient of each.
  const double more =
      2 * static_cast<double>(scores) * static_cast<double>(3 * attention.head_dim() + 2 * attention.v_dim());
  return {flops + more, 3 * bytes - static_cast<double>(mask)};
}

}  // namespace attnfuzz
