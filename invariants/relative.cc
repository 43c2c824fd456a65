#include "invariants/relative.h"

#include <algorithm>

namespace attnfuzz {
namespace {

constexpr int kBatchAxis = 0, kTokenAxis = 2, kKeyAxis = 3;

// An absent tensor has size 1 everywhere, as a broadcast axis has.
void Cut(Tensor& tensor, int axis, int64_t begin, int64_t count) {
  if (tensor.shape[axis] > 1) tensor = tensor.Slice(axis, begin, count);
}

std::vector<Tensor*> ByQuery(Call& call) {
  Attention& a = call.attention;
  return {&a.q, &a.q_scales.values, &call.unquantized.q, &a.dout, &a.mask};
}

std::vector<Tensor*> ByKey(Call& call) {
  Attention& a = call.attention;
  return {&a.k, &a.v, &a.k_scales.values, &a.v_scales.values, &call.unquantized.k, &call.unquantized.v};
}

// Each list along the last axis keeps its entries below `limit`, in their order.
template <typename Entry>
void KeepListed(Tensor& lists, int64_t limit, Entry none) {
  lists = lists.As(lists.dtype);
  const int64_t width = lists.shape[lists.rank - 1];
  auto* const entries = reinterpret_cast<Entry*>(lists.data);
  for (Entry* list = entries; list < entries + lists.Count(); list += width)
    std::fill(std::remove_if(list, list + width, [&](Entry entry) { return entry >= limit; }), list + width, none);
}

void KeepTokens(Relative& relative, int64_t first_query, int64_t queries, int64_t keys) {
  Case& c = relative.c;
  Attention& a = relative.call.attention;
  for (Tensor* tensor : ByQuery(relative.call)) Cut(*tensor, kTokenAxis, first_query, queries);
  for (Tensor* tensor : ByKey(relative.call)) Cut(*tensor, kTokenAxis, 0, keys);
  Cut(a.mask, kKeyAxis, 0, keys);
  if (a.indices) {
    Cut(a.indices, 1, first_query, queries);
    KeepListed<int32_t>(a.indices, keys, -1);
  }
  if (a.blocks) {
    const int64_t key_blocks = (keys + a.block_k - 1) / a.block_k;
    Cut(a.blocks, kTokenAxis, 0, (queries + a.block_q - 1) / a.block_q);
    Cut(a.blocks, kKeyAxis, 0, key_blocks);
    KeepListed(a.blocks, key_blocks, kNoBlock);
  }
  c.storage.capacity = std::max(c.storage.capacity, c.kv_len);  // A cache keeps its size.
  c.q_len = queries;
  c.kv_len = keys;
  relative.first_query = first_query;
  Reconcile(relative);
}

}  // namespace

Relative Again(const Original& original, std::string text) {
  Relative relative{.text = std::move(text), .c = original.c, .call = original.call};
  relative.c.before.clear();
  relative.c.steps.clear();
  return relative;
}

void Reconcile(Relative& relative) {
  Case& c = relative.c;
  Normalize(c);
  Attention& a = relative.call.attention;
  std::tie(a.options, a.q_lens, a.kv_lens, relative.call.storage) = std::tie(c.options, c.q_lens, c.kv_lens, c.storage);
}

void KeepSequence(Relative& relative, int64_t b) {
  Case& c = relative.c;
  Attention& a = relative.call.attention;
  for (const std::vector<Tensor*>& tensors : {ByQuery(relative.call), ByKey(relative.call), {&a.indices, &a.blocks}})
    for (Tensor* tensor : tensors) Cut(*tensor, kBatchAxis, b, 1);
  if (a.alibi_slopes.rank == 2) Cut(a.alibi_slopes, kBatchAxis, b, 1);
  const int64_t queries = c.QLen(b), keys = c.KvLen(b);
  c.batch = 1;
  c.q_lens = c.kv_lens = {};
  relative.first_sequence = b;
  KeepTokens(relative, 0, queries, keys);
}

void KeepQueries(Relative& relative, int64_t begin, int64_t end) {
  const int64_t later = relative.c.q_len - end;
  for (int64_t& keys : relative.c.kv_lens) keys -= later;
  KeepTokens(relative, begin, end - begin, relative.c.kv_len - later);
}

void ForEachSharedRow(const Relative& relative, const Output& output,
                      const std::function<void(const OutputRow&, const OutputRow&)>& visit) {
  const Attention& a = relative.call.attention;
  if (!relative.outputs[output.id] || !a.Has(output)) return;
  const int64_t sequences = output.rows == Output::kByHead ? 1 : a.batch();
  const int64_t heads = output.rows == Output::kByKey ? a.kv_heads() : a.q_heads();
  const int64_t first_token = output.rows == Output::kByQuery ? relative.first_query : 0;
  for (OutputRow row; row.batch < sequences; ++row.batch) {
    for (row.head = 0; row.head < heads; ++row.head) {
      for (row.token = 0; row.token < a.Length(output, row.batch); ++row.token) {
        if (!relative.shares || relative.shares(output, row))
          visit({relative.first_sequence + row.batch, row.head, first_token + row.token}, row);
      }
    }
  }
}

}  // namespace attnfuzz
