// What a call means, apart from where its numbers lie. This is all that an oracle sees.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "cases/options.h"
#include "cases/outputs.h"

namespace attnfuzz {

struct KeyRange {
  int64_t begin = 0, end = 0;  // begin <= end.
};

inline constexpr uint16_t kNoBlock = 0xFFFF;

// A key is visible if the sequence's length, the causal rule, the window, the block list and the mask all allow it.
struct Attention {
  // q [B, H, Sq, D], k [B, Hkv, Sk, D] and v [B, Hkv, Sk, Dv], of one type and with an inner stride of 1.
  // Rows past a sequence's length hold anything. Query head h reads key head h / (H / Hkv).
  Tensor q, k, v;
  std::vector<int64_t> q_lens, kv_lens;  // Per sequence, or empty where all are full.
  Options options;

  // Optional. Bool (true attends) or added to the scaled scores. [B, H, Sq, Sk], where any axis may have size 1.
  Tensor mask;
  // Optional, u16 [B, H, ceil(Sq / block_q), ceil(Sk / block_k)]: the kept key blocks, rising, padded with kNoBlock.
  Tensor blocks;
  int64_t block_q = 0, block_k = 0;

  DType dtype() const { return q.dtype; }
  int64_t batch() const { return q.shape[0]; }
  int64_t q_heads() const { return q.shape[1]; }
  int64_t kv_heads() const { return k.shape[1]; }
  int64_t head_dim() const { return q.shape[3]; }
  int64_t v_dim() const { return v.shape[3]; }
  int64_t QLen(int64_t b) const { return q_lens.empty() ? q.shape[2] : q_lens[b]; }
  int64_t KvLen(int64_t b) const { return kv_lens.empty() ? k.shape[2] : kv_lens[b]; }
  int64_t KvHead(int64_t h) const { return h / (q_heads() / kv_heads()); }
  double Scale() const { return options.scale ? *options.scale : 1 / std::sqrt(std::fmax(head_dim(), 1)); }
  int64_t Width(const Output& output) const { return output.has_channels ? v_dim() : 1; }
  std::vector<int64_t> Shape(const Output& output) const;

  // The keys that the length, the causal rule and the window leave to query i. Both ends rise with i.
  KeyRange Band(int64_t b, int64_t i) const;

  // A sequence's keys without those behind every query's window, which may hold anything.
  KeyRange Reach(int64_t b) const { return {Band(b, 0).begin, KvLen(b)}; }

  // The mask's row for a query, as a tensor [Sk] whose stride is 0 where the key axis is broadcast.
  Tensor MaskRow(int64_t b, int64_t h, int64_t i) const;

  // What is added to the scores of `keys`, by every rule at once: -infinity where a key is hidden.
  void Bias(int64_t b, int64_t h, int64_t i, KeyRange keys, double* bias) const;
};

}  // namespace attnfuzz
