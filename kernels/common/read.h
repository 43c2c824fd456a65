// From a call of the C ABI to a checked Problem. Each function that returns text gives the reason to refuse, or null.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "kernels/common/codes.h"
#include "kernels/common/problem.h"

namespace attnfuzz::kernel {

// `axes` gives the tensor's axis for batch, head, token and channel, or -1. A missing tensor, or one of another rank,
// gives an absent view.
inline View ViewOf(const attnfuzz_tensor* tensor, std::array<int, 4> axes) {
  constexpr int32_t kBytes[] = {4, 2, 2, 8, 1, 4, 8, 2, 1, 1, 1, 1, 1};
  if (tensor == nullptr || tensor->rank != *std::max_element(axes.begin(), axes.end()) + 1) return {};
  if (tensor->dtype < ATTNFUZZ_F32 || tensor->dtype > ATTNFUZZ_E8M0) return {};
  const auto size = [&](int n) { return axes[n] < 0 ? 1 : tensor->shape[axes[n]]; };
  const auto stride = [&](int n) { return size(n) == 1 ? 0 : tensor->strides[axes[n]]; };
  return {static_cast<char*>(tensor->data),
          tensor->dtype,
          kBytes[tensor->dtype],
          {size(0), size(1), size(2), size(3)},
          {stride(0), stride(1), stride(2), stride(3)}};
}

// Of "q", "k" or "v", whose rows have these axes. False if a scale is missing.
inline bool ReadCoding(const attnfuzz_call& call, const std::string& name, int32_t encoding, std::array<int, 4> axes,
                       Coding& coding) {
  coding = {encoding};
  if (!coding) return true;
  const auto per = static_cast<int32_t>(attnfuzz_find_option(&call, "scales_per", ATTNFUZZ_PER_TENSOR));
  coding.by_row = per == ATTNFUZZ_PER_TOKEN || encoding >= ATTNFUZZ_KV_Q8_0;
  if (!coding.by_row) axes = {0, per == ATTNFUZZ_PER_HEAD ? 1 : -1, -1, -1};
  coding.scales = ViewOf(attnfuzz_find_tensor(&call, (name + "_descale").c_str()), axes);
  if (const attnfuzz_tensor* global = attnfuzz_find_tensor(&call, (name + "_global_scale").c_str()))
    coding.global = static_cast<const float*>(global->data);
  return (coding.scales || BlocksOf(encoding, 0).scale_bytes > 0) &&
         (coding.global != nullptr || encoding != ATTNFUZZ_KV_NVFP4);
}

// Reads no element, so the tensors may lie on a device.
inline const char* Describe(const attnfuzz_call& call, Problem& p) {
  const int32_t form = call.options->form;
  if (form < ATTNFUZZ_DENSE || form > ATTNFUZZ_SPARSE) return "the form is unknown";
  const bool paged = form == ATTNFUZZ_PAGED, packed = paged || form == ATTNFUZZ_PACKED;
  const bool cached = paged || form == ATTNFUZZ_DECODE || form == ATTNFUZZ_CACHE;
  constexpr std::array kBatched = {0, 1, 2, 3}, kPacked = {-1, 1, 0, 2}, kPaged = {0, 2, 1, 3};
  const auto find = [&](const char* name) { return attnfuzz_find_tensor(&call, name); };
  bool complete = true;
  const auto view = [&](const char* name, std::array<int, 4> axes) {
    const View found = ViewOf(find(name), axes);
    complete = complete && found;
    return found;
  };
  const auto indices = [&](const char* name, int64_t rows) -> const int32_t* {
    const attnfuzz_tensor* found = find(name);
    complete = complete && found != nullptr && found->dtype == ATTNFUZZ_I32 && found->shape[0] == rows;
    return complete ? static_cast<const int32_t*>(found->data) : nullptr;
  };

  p = Problem{};
  p.options = *call.options;
  const auto query_axes = packed ? kPacked : kBatched, key_axes = paged ? kPaged : query_axes;
  p.q = view("q", query_axes);
  p.out = view("out", query_axes);
  p.lse = view("lse", packed ? std::array{-1, 0, 1, -1} : std::array{0, 1, 2, -1});
  p.k = view(cached ? "k_cache" : "k", key_axes);
  p.v = view(cached ? "v_cache" : "v", key_axes);
  if (form == ATTNFUZZ_CACHE) {
    p.new_k = view("k", kBatched);
    p.new_v = view("v", kBatched);
  }
  if (form == ATTNFUZZ_SPARSE) p.blocks = view("blocks", kBatched);
  if (find("mask") != nullptr) p.mask = view("mask", kBatched);
  if (find("indices") != nullptr) p.indices = view("indices", {0, -1, 1, 2});
  if (find("sinks") != nullptr) p.sinks = view("sinks", {-1, 0, -1, -1});
  if (const attnfuzz_tensor* slopes = find("alibi_slopes"))
    p.slopes = view("alibi_slopes", {slopes->rank == 2 ? 0 : -1, slopes->rank == 2 ? 1 : 0, -1, -1});

  p.batch = packed && find("q_lens") != nullptr ? find("q_lens")->shape[0] : p.q.size.batch;
  if (form != ATTNFUZZ_DENSE) p.kv_lens = indices("kv_lens", p.batch);
  if (packed || form == ATTNFUZZ_PADDED || form == ATTNFUZZ_SPARSE) p.q_lens = indices("q_lens", p.batch);
  if (packed) p.q_starts = indices("cu_seqlens_q", p.batch + 1);
  if (form == ATTNFUZZ_PACKED) p.kv_starts = indices("cu_seqlens_k", p.batch + 1);
  if (paged) p.block_table = indices("block_table", p.batch);
  const auto encoding = static_cast<int32_t>(attnfuzz_find_option(&call, "kv_dtype", ATTNFUZZ_KV_SAME));
  if (encoding < ATTNFUZZ_KV_SAME || encoding > ATTNFUZZ_KV_MXFP4) return "the encoding is unknown";
  const int32_t of_q = p.q.dtype == ATTNFUZZ_E4M3   ? ATTNFUZZ_KV_E4M3
                       : p.q.dtype == ATTNFUZZ_E5M2 ? ATTNFUZZ_KV_E5M2
                                                    : 0;
  complete = complete && ReadCoding(call, "q", of_q, query_axes, p.q_coding) &&
             ReadCoding(call, "k", encoding, key_axes, p.k_coding) &&
             ReadCoding(call, "v", encoding, key_axes, p.v_coding);
  if (!complete) return "a tensor of this form is missing, or has the wrong rank, type or length";

  if (paged) p.pages_per_sequence = find("block_table")->shape[1];
  p.dtype = p.q_coding ? p.out.dtype : p.q.dtype;
  p.heads = p.q.size.head;
  p.kv_heads = p.k.size.head;
  p.head_dim = p.q.size.channel;
  p.v_dim = (p.v_coding ? p.out : p.v).size.channel;
  const double root = std::sqrt(static_cast<double>(std::max<int64_t>(p.head_dim, 1)));
  p.scale = static_cast<float>(p.options.has_scale != 0 ? p.options.scale : 1 / root);
  p.softcap = static_cast<float>(attnfuzz_find_option(&call, "softcap", 0));
  p.chunk = static_cast<int64_t>(attnfuzz_find_option(&call, "chunk", 0));
  p.v_in_k = attnfuzz_find_option(&call, "v_in_k", 0) != 0;
  return nullptr;
}

// Reads no element either.
inline const char* CheckShapes(const Problem& p) {
  const auto is = [](const View& view, int32_t dtype, View::Axes size) {
    return view.dtype == dtype && view.size.batch == size.batch && view.size.head == size.head &&
           view.size.token == size.token && view.size.channel == size.channel;
  };
  const View::Axes q = p.q.size, k = p.k.size, mask = p.mask.size;
  if (p.dtype > ATTNFUZZ_BF16) return "q must be f32, f16 or bf16";
  if (p.kv_heads == 0 ? p.heads != 0 : p.heads % p.kv_heads != 0) return "kv_heads does not divide q_heads";
  constexpr int32_t kCodeTypes[] = {ATTNFUZZ_E4M3, ATTNFUZZ_E5M2, ATTNFUZZ_I8, ATTNFUZZ_U8};
  const int32_t stored = p.k_coding ? kCodeTypes[std::min(p.k_coding.encoding - 1, 3)] : p.dtype;
  const auto width = [&](int64_t channels) {
    const Blocks blocks = BlocksOf(p.k_coding.encoding, channels);
    return channels % blocks.channels == 0 ? channels / blocks.channels * blocks.bytes : -1;
  };
  if (!is(p.k, stored, {p.block_table != nullptr ? k.batch : q.batch, k.head, k.token, width(q.channel)})) {
    return "k and q differ in type, batch or head size";
  }
  if (!is(p.v, stored, {k.batch, k.head, k.token, width(p.v_dim)}))
    return "k and v differ in type, batch, heads or length";
  if (!is(p.out, p.dtype, {q.batch, q.head, q.token, p.v_dim}) ||
      !is(p.lse, ATTNFUZZ_F32, {q.batch, q.head, q.token, 1})) {
    return "out or lse has the wrong type or shape";
  }
  if (p.new_k && (!is(p.new_k, p.dtype, {q.batch, k.head, q.token, q.channel}) ||
                  !is(p.new_v, p.dtype, {q.batch, k.head, q.token, p.v_dim}))) {
    return "the new keys or values have the wrong type or shape";
  }
  const auto fits = [](int64_t size, int64_t full) { return size == 1 || size == full; };
  if (p.mask && p.mask.dtype > ATTNFUZZ_BF16 && p.mask.dtype != ATTNFUZZ_BOOL) {
    return "the mask must be bool, f32, f16 or bf16";
  }
  if (!fits(mask.batch, p.batch) || !fits(mask.head, q.head) || (p.q_starts == nullptr && !fits(mask.token, q.token))) {
    return "the mask does not broadcast to the queries";
  }
  for (const View& each : {p.slopes, p.sinks}) {
    if (each && (each.dtype != ATTNFUZZ_F32 || each.size.head != q.head || !fits(each.size.batch, p.batch)))
      return "alibi_slopes and sinks must be f32, with a number for each head";
  }
  if (p.indices && (p.indices.dtype != ATTNFUZZ_I32 || p.indices.size.batch != p.batch || p.blocks))
    return "indices must be i32, with lists for each sequence and no blocks";
  if (!p.blocks) return nullptr;
  const int64_t block_q = p.options.block_q, block_k = p.options.block_k;
  if (block_q < 1 || block_k < 1) return "a block must hold a token";
  const View::Axes blocks = {q.batch, q.head, (q.token + block_q - 1) / block_q, (k.token + block_k - 1) / block_k};
  return is(p.blocks, ATTNFUZZ_U16, blocks) ? nullptr : "blocks has the wrong type or shape";
}

// Reads the lengths and the block table. A device kernel calls it on a Problem that points to host copies of those.
inline const char* CheckLengths(const Problem& p) {
  const auto inside = [](const int32_t* starts, int64_t b, int64_t length, int64_t room) {
    const int64_t start = starts != nullptr ? starts[b] : 0;
    return start >= 0 && length >= 0 && start + length <= room;
  };
  const int64_t slots = p.k.size.token, capacity = p.block_table != nullptr ? p.pages_per_sequence * slots : slots;
  for (int64_t b = 0; b < p.batch; ++b) {
    const int64_t keys = p.KvLen(b);
    if (!inside(p.q_starts, b, p.QLen(b), p.q.size.token)) return "a sequence reaches outside q";
    if (!inside(p.kv_starts, b, keys, capacity)) return "a sequence is longer than the capacity for its keys";
    if (p.new_k && keys < p.QLen(b)) return "the append starts before the cache";
    if (p.mask.size.channel != 1 && p.mask.size.channel < keys) return "the mask is shorter than the keys";
    if ((p.mask.size.token != 1 && p.mask.size.token < p.QLen(b)) || (p.indices && p.indices.size.token < p.QLen(b)))
      return "the mask or indices lacks a query's row";
    for (int64_t n = 0; p.block_table != nullptr && n * slots < keys; ++n) {
      const int32_t page = p.block_table[b * p.pages_per_sequence + n];
      if (page < 0 || page >= p.k.size.batch) return "the block table names a page outside the pool";
    }
  }
  return nullptr;
}

// All three steps, for tensors in host memory.
inline const char* Read(const attnfuzz_call& call, Problem& p) {
  if (const char* reason = Describe(call, p)) return reason;
  if (const char* reason = CheckShapes(p)) return reason;
  return CheckLengths(p);
}

}  // namespace attnfuzz::kernel
