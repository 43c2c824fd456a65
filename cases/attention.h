// What a call means, apart from where its numbers lie. This is all that an oracle sees.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "cases/encodings/scales.h"
#include "cases/options.h"
#include "cases/outputs.h"

namespace attnfuzz {

struct KeyRange {
  int64_t begin = 0, end = 0;  // begin <= end.
};

inline constexpr uint16_t kNoBlock = 0xFFFF;

// A key is visible if the sequence's length, the causal rule, the window, the chunk, the lists and the mask all allow
// it.
struct Attention {
  // q [B, H, Sq, D], k [B, Hkv, Sk, D] and v [B, Hkv, Sk, Dv], with an inner stride of 1, and of one type unless they
  // have scales. Rows past a sequence's length hold anything. Query head h reads key head h / (H / Hkv).
  Tensor q, k, v;
  std::vector<int64_t> q_lens, kv_lens;  // Per sequence, or empty where all are full.
  Options options;

  // Optional. Bool (true attends) or added to the scaled scores. [B, H, Sq, Sk], where any axis may have size 1.
  Tensor mask;
  // Optional, u16 [B, H, ceil(Sq / block_q), ceil(Sk / block_k)]: the kept key blocks, rising, padded with kNoBlock.
  Tensor blocks;
  int64_t block_q = 0, block_k = 0;
  // Optional, i32 [B, Sq, K]: the keys of each query in any order, none twice, and -1 for no key. Not with `blocks`.
  Tensor indices;
  // Optional, finite, [H] or [B, H]. ALiBi takes the slope times the key's distance from the query off each score.
  Tensor alibi_slopes;
  // Optional, [H]: a logit that joins the sum of the weights and has no value. It is finite, or -infinity for none.
  Tensor sinks;
  bool caps_bias = false;  // No call asks for this. It is the convention in which the soft cap comes after the bias.

  // Optional. A tensor that has scales holds codes. K and V have one encoding, and Q has scales only if they do.
  Scales q_scales, k_scales, v_scales;
  DType out_dtype = DType::kF32;  // Counts only where Q has scales.
  // Optional, and never beside scales: the gradient of the output, in its shape and type and with an inner stride of 1.
  // It asks for the backward pass. Its rows past a sequence's length count as zeros.
  Tensor dout;

  DType dtype() const { return q_scales ? out_dtype : q.dtype; }
  int64_t batch() const { return q.shape[0]; }
  int64_t q_heads() const { return q.shape[1]; }
  int64_t kv_heads() const { return k.shape[1]; }
  int64_t head_dim() const { return q.shape[3]; }
  int64_t v_dim() const { return v.shape[3]; }
  int64_t QLen(int64_t b) const { return q_lens.empty() ? q.shape[2] : q_lens[b]; }
  int64_t KvLen(int64_t b) const { return kv_lens.empty() ? k.shape[2] : kv_lens[b]; }
  int64_t KvHead(int64_t h) const { return h / (q_heads() / kv_heads()); }
  double Scale() const { return options.scale ? *options.scale : 1 / std::sqrt(std::fmax(head_dim(), 1)); }
  bool Has(const Output& output) const { return !IsGradient(output.id) || (dout && (output.id != kDsinks || sinks)); }
  int64_t Width(const Output& output) const {
    return !output.has_channels ? 1 : output.id == kDq || output.id == kDk ? head_dim() : v_dim();
  }
  // The rows of one head that belong to a sequence.
  int64_t Length(const Output& output, int64_t b) const {
    return output.rows == Output::kByQuery ? QLen(b) : output.rows == Output::kByKey ? KvLen(b) : 1;
  }
  std::vector<int64_t> Shape(const Output& output) const;

  // Where query i sits among the keys. That may be before the first or past the last.
  int64_t Position(int64_t b, int64_t i) const {
    return options.Alignment() == Causal::kTopLeft ? i : i + KvLen(b) - QLen(b);
  }

  double Slope(int64_t b, int64_t h) const {
    return !alibi_slopes ? 0 : alibi_slopes.rank == 1 ? alibi_slopes.Get(h) : alibi_slopes.Get(b, h);
  }
  double Sink(int64_t h) const { return sinks ? sinks.Get(h) : -kInfinity; }

  // The keys that the length, the causal rule, the window and the chunk leave to query i. Both ends rise with i.
  KeyRange Band(int64_t b, int64_t i) const;

  // A sequence's keys without those behind every query's window or chunk, which may hold anything.
  KeyRange Reach(int64_t b) const { return {Band(b, 0).begin, KvLen(b)}; }

  // The entries of a query's row of `indices`.
  std::span<const int32_t> KeyList(int64_t b, int64_t i) const {
    return {reinterpret_cast<const int32_t*>(indices.At(b, i)), static_cast<size_t>(indices.shape[2])};
  }

  // The mask's row for a query, as a tensor [Sk] whose stride is 0 where the key axis is broadcast.
  Tensor MaskRow(int64_t b, int64_t h, int64_t i) const;

  // What is added to the scores of `keys`, by every rule and ALiBi at once: -infinity where a key is hidden.
  void Bias(int64_t b, int64_t h, int64_t i, KeyRange keys, double* bias) const;
  std::vector<int64_t> KeysSeen(int64_t b, int64_t h, int64_t i) const;  // In rising order.
};

// The tensors that options bring, beside the mask and the block list. These are their names everywhere.
inline constexpr std::pair<const char*, Tensor Attention::*> kOptionTensors[] = {
    {"indices", &Attention::indices}, {"alibi_slopes", &Attention::alibi_slopes}, {"sinks", &Attention::sinks}};

struct OperandMembers {
  template <typename T>
  using Member = T Attention::*;

  const char* name;
  Member<Tensor> values;
  Member<Scales> scales;
};
inline constexpr OperandMembers kOperands[] = {{"q", &Attention::q, &Attention::q_scales},
                                               {"k", &Attention::k, &Attention::k_scales},
                                               {"v", &Attention::v, &Attention::v_scales}};

// The coarsest that can hold every f32 scale. The C ABI has one for each key head, also for Q.
ScalesPer ScalesPerOf(const Attention& attention);

}  // namespace attnfuzz
