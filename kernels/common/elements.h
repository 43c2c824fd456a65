// Moving the elements of a Problem that lies in host memory.
#pragma once

#include <cstring>
#include <limits>
#include <vector>

#include "cases/dtype.h"
#include "kernels/common/codes.h"
#include "kernels/common/problem.h"

namespace attnfuzz::kernel {

inline constexpr float kHidden = -std::numeric_limits<float>::infinity();

// Calls `use` with a function from a channel of `row` to its value, so that a loop in `use` tests the type only once.
// A bool gives what it adds to a score.
template <typename Use>
void WithChannels(const View& view, const char* row, Use use) {
  const int64_t step = view.stride.channel;
  const auto* halves = reinterpret_cast<const uint16_t*>(row);
  switch (view.dtype) {
    case ATTNFUZZ_F16: return use([=](int64_t c) { return F16ToFloat(halves[c * step]); });
    case ATTNFUZZ_BF16: return use([=](int64_t c) { return Bf16ToFloat(halves[c * step]); });
    case ATTNFUZZ_BOOL: return use([=](int64_t c) { return row[c * step] != 0 ? 0 : kHidden; });
    default: return use([=](int64_t c) { return reinterpret_cast<const float*>(row)[c * step]; });
  }
}

// Every channel of a row, as floats `step` apart.
inline void LoadRow(const View& view, const char* row, float* to, int64_t step = 1) {
  WithChannels(view, row, [&](auto channel) {
    for (int64_t c = 0; c < view.size.channel; ++c) to[c * step] = channel(c);
  });
}

// Query i, or key j of K or V, as floats: code times scale where it is quantized.
inline void LoadQuery(const Problem& p, int64_t b, int64_t head, int64_t i, float* to) {
  char* row = p.QueryRow(p.q, b, head, i);
  if (!p.q_coding) return LoadRow(p.q, row, to);
  Dequantize(p.q_coding, {row, p.q.stride.channel}, p.QueryScales(b, head, i), p.head_dim, to);
}

inline void LoadKey(const Problem& p, bool of_v, int64_t b, int64_t kv_head, int64_t j, float* to) {
  const View& view = of_v ? p.v : p.k;
  const Coding& coding = of_v ? p.v_coding : p.k_coding;
  char* row = p.KeyRow(view, b, kv_head, j);
  if (!coding) return LoadRow(view, row, to);
  Dequantize(coding, {row, view.stride.channel}, p.KeyScales(coding, b, kv_head, j), of_v ? p.v_dim : p.head_dim, to);
}

// Rounds floats that lie `step` apart into every channel of a row.
inline void StoreRow(const View& view, char* row, const float* from, int64_t step = 1) {
  const int64_t width = view.size.channel, stride = view.stride.channel;
  auto* halves = reinterpret_cast<uint16_t*>(row);
  if (view.dtype == ATTNFUZZ_F16) {
    for (int64_t c = 0; c < width; ++c) halves[c * stride] = FloatToF16(from[c * step]);
  } else if (view.dtype == ATTNFUZZ_BF16) {
    for (int64_t c = 0; c < width; ++c) halves[c * stride] = FloatToBf16(from[c * step]);
  } else {
    for (int64_t c = 0; c < width; ++c) reinterpret_cast<float*>(row)[c * stride] = from[c * step];
  }
}

// Bit for bit, between views of one type and width.
inline void CopyRow(const View& from, const char* source, const View& to, char* target) {
  const int64_t bytes = from.element_bytes, width = from.size.channel;
  const int64_t run = from.stride.channel == 1 && to.stride.channel == 1 ? width : 1;
  for (int64_t c = 0; c < width; c += run) {
    std::memcpy(target + c * to.stride.channel * bytes, source + c * from.stride.channel * bytes, run * bytes);
  }
}

// Puts new token i of K or V into a slot of its cache.
inline void AppendToken(const Problem& p, bool of_v, int64_t b, int64_t h, int64_t i, int64_t slot,
                        const Rounder& rounder = {}) {
  const View &from = of_v ? p.new_v : p.new_k, &cache = of_v ? p.v : p.k;
  const Coding& coding = of_v ? p.v_coding : p.k_coding;
  if (of_v && p.v_in_k) return;
  if (!coding) return CopyRow(from, from.Row(b, h, i), cache, cache.Row(b, h, slot));
  std::vector<float> values(from.size.channel);
  LoadRow(from, from.Row(b, h, i), values.data());
  Quantize(coding, values, {cache.Row(b, h, slot), cache.stride.channel}, p.KeyScales(coding, b, h, slot), rounder);
}

// The first step of the cache form. Does nothing in the others.
inline void AppendToCache(const Problem& p) {
  for (int64_t b = 0; p.new_k && b < p.batch; ++b) {
    const int64_t tokens = p.QLen(b), start = p.KvLen(b) - tokens;
    for (int64_t h = 0; h < p.kv_heads; ++h) {
      for (int64_t i = 0; i < tokens; ++i)
        for (const bool of_v : {false, true}) AppendToken(p, of_v, b, h, i, start + i);
    }
  }
}

}  // namespace attnfuzz::kernel
