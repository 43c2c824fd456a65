// A call of any form as sequences, heads and tokens. Header only, and plain data that a CUDA kernel can take by value.
#pragma once

#include <cstdint>

#include "attnfuzz_plugin.h"

#ifdef __CUDACC__
#define ATTNFUZZ_HOST_DEVICE __host__ __device__
#else
#define ATTNFUZZ_HOST_DEVICE
#endif

namespace attnfuzz::kernel {

// The domain of a kernel that takes every form and tensor, the invalid ones included, and all of attnfuzz_options.
inline constexpr char kEveryCase[] =
    "form=any layout=any causal=any window=any scale=any grouped=any own_v_dim=any empty=any invalid=any strides=any "
    "offsets=any kv_shared=any mask=any mask_dtype=any mask_broadcast=any mask_expand=any shared_buffer=any "
    "spare_keys=any spare_seqlen=any freed_pages=any";

// What it adds to take the options of serving kernels too.
inline constexpr char kServingOptions[] =
    " softcap=any alibi=any sinks=any chunk=any indices=any v_in_k=any packed_mask=any";

// And to take codes.
inline constexpr char kEveryEncoding[] = " kv_dtype=any q_dtype=any scales_per=any";

struct Range {
  int64_t begin = 0, end = 0;
};

// A tensor with the axes [batch, head, token, channel], whatever its form calls them. In a pool of pages `batch` is the
// page and `token` the slot; in a mask `channel` is the key. An axis that the tensor lacks has size 1.
struct View {
  struct Axes {
    int64_t batch, head, token, channel;
  };

  char* data = nullptr;
  int32_t dtype = ATTNFUZZ_F32;
  int32_t element_bytes = 0;  // 0 if the call has no such tensor.
  Axes size = {1, 1, 1, 1};
  Axes stride = {0, 0, 0, 0};  // In elements. 0 on an axis of size 1, which therefore broadcasts.

  ATTNFUZZ_HOST_DEVICE explicit operator bool() const { return element_bytes != 0; }

  ATTNFUZZ_HOST_DEVICE char* Row(int64_t batch, int64_t head, int64_t token) const {
    return data + (batch * stride.batch + head * stride.head + token * stride.token) * element_bytes;
  }
};

// How the rows of Q, K or V make numbers, if they hold codes. Their views then count bytes as channels.
struct Coding {
  int32_t encoding = ATTNFUZZ_KV_SAME;
  bool by_row = false;  // `scales` has the axes of the codes. Otherwise it has at most a sequence and a key head.
  View scales;          // Absent where the rows hold them.
  const float* global = nullptr;

  ATTNFUZZ_HOST_DEVICE explicit operator bool() const { return encoding != ATTNFUZZ_KV_SAME; }
};

struct Problem {
  attnfuzz_options options;
  int32_t dtype;  // Of `out`.
  int64_t batch, heads, kv_heads, head_dim, v_dim;
  float scale;  // The default, where the call gives none.
  float softcap;
  int64_t chunk;
  bool v_in_k;

  View q, out, lse;
  View k, v;          // What the queries attend to: the caches, in a form that has them.
  View new_k, new_v;  // The cache form: what to append first.
  View mask, blocks;
  View indices, slopes, sinks;  // In `indices`, `channel` is the place in a list.
  Coding q_coding, k_coding, v_coding;

  // Null where the form has none.
  const int32_t *q_lens, *kv_lens, *q_starts, *kv_starts, *block_table;
  int64_t pages_per_sequence;

  ATTNFUZZ_HOST_DEVICE int64_t QLen(int64_t b) const { return q_lens != nullptr ? q_lens[b] : q.size.token; }
  ATTNFUZZ_HOST_DEVICE int64_t KvLen(int64_t b) const { return kv_lens != nullptr ? kv_lens[b] : k.size.token; }
  ATTNFUZZ_HOST_DEVICE int64_t Group() const { return kv_heads == 0 ? 1 : heads / kv_heads; }

  // The row of `q`, `out` or `lse` for query i of sequence b.
  ATTNFUZZ_HOST_DEVICE char* QueryRow(const View& view, int64_t b, int64_t head, int64_t i) const {
    return view.Row(b, head, q_starts != nullptr ? q_starts[b] + i : i);
  }

  // The row of `k` or `v` for key j of sequence b.
  ATTNFUZZ_HOST_DEVICE char* KeyRow(const View& view, int64_t b, int64_t kv_head, int64_t j) const {
    if (block_table == nullptr) return view.Row(b, kv_head, kv_starts != nullptr ? kv_starts[b] + j : j);
    return view.Row(block_table[b * pages_per_sequence + j / view.size.token], kv_head, j % view.size.token);
  }

  // The scales of those rows.
  char* QueryScales(int64_t b, int64_t head, int64_t i) const {
    return q_coding.by_row ? QueryRow(q_coding.scales, b, head, i) : q_coding.scales.Row(b, head / Group(), 0);
  }
  char* KeyScales(const Coding& coding, int64_t b, int64_t kv_head, int64_t j) const {
    return coding.by_row && coding.scales ? KeyRow(coding.scales, b, kv_head, j) : coding.scales.Row(b, kv_head, 0);
  }

  // Where query i sits among the keys.
  ATTNFUZZ_HOST_DEVICE int64_t Position(int64_t b, int64_t i) const {
    return options.window_align == ATTNFUZZ_TOP_LEFT ? i : i + KvLen(b) - QLen(b);
  }

  // The keys that the length, the causal rule, the window and the chunk leave to query i. Both ends rise with i, and
  // begin <= end.
  ATTNFUZZ_HOST_DEVICE Range Visible(int64_t b, int64_t i) const {
    const int64_t length = KvLen(b), own = Position(b, i);
    int64_t behind = options.window_left, ahead = options.causal != ATTNFUZZ_NOT_CAUSAL ? 0 : options.window_right;
    if (chunk > 0) {
      if (own < 0) return {};
      const int64_t place = own % chunk;
      if (behind < 0 || behind > place) behind = place;
      if (ahead < 0 || ahead >= chunk - place) ahead = chunk - place - 1;
    }
    const auto clip = [length](int64_t key) { return key < 0 ? 0 : key > length ? length : key; };
    return {behind < 0 ? 0 : clip(own - behind), ahead < 0 ? length : clip(own + ahead + 1)};
  }

  // These three need their tensors.
  float Slope(int64_t b, int64_t head) const { return *reinterpret_cast<const float*>(slopes.Row(b, head, 0)); }
  float Sink(int64_t head) const { return *reinterpret_cast<const float*>(sinks.Row(0, head, 0)); }
  const int32_t* KeyList(int64_t b, int64_t i) const { return reinterpret_cast<const int32_t*>(indices.Row(b, 0, i)); }

  // The sparse form: `blocks.size.channel` entries, the kept key blocks of query i and then ATTNFUZZ_NO_BLOCK.
  ATTNFUZZ_HOST_DEVICE const uint16_t* KeptBlocks(int64_t b, int64_t head, int64_t i) const {
    return reinterpret_cast<const uint16_t*>(blocks.Row(b, head, i / options.block_q));
  }
};

}  // namespace attnfuzz::kernel
