// Recordings of packed and paged sequences.

#include <algorithm>
#include <numeric>

#include "base/limits.h"
#include "cases/layout/forms.h"
#include "recordings/quantized.h"
#include "recordings/sequences.h"

namespace attnfuzz {
namespace {

using Lengths = std::vector<int64_t>;

// Where each sequence starts among the tokens, and how many of them it uses.
struct Sequences {
  Lengths starts, lengths;
};

// Offsets alone, lengths alone, or both: then a sequence may use only the first of its tokens.
Sequences ReadSequences(Contents& contents, const std::string& offsets, const std::string& lengths, int64_t batch,
                        int64_t tokens, const std::string& tensor) {
  const std::string limit = "the tokens in " + tensor;
  if (!contents.Has(offsets) && !contents.Has(lengths))
    throw InputError("packed sequences need the tensor {} or {}", offsets, lengths);
  Sequences found;
  if (contents.Has(lengths)) found.lengths = contents.Indices(lengths, batch, tokens, limit);
  if (contents.Has(offsets)) {
    const int64_t count = contents.Has(lengths) ? std::ssize(found.lengths) : batch;
    found.starts = contents.Indices(offsets, count == kAnySize ? count : count + 1, tokens, limit);
  } else {
    found.starts.resize(found.lengths.size() + 1);
    std::partial_sum(found.lengths.begin(), found.lengths.end(), found.starts.begin() + 1);
  }
  if (found.starts.empty() || found.starts[0] != 0 || !std::ranges::is_sorted(found.starts))
    throw InputError("{} must start at 0 and never fall", offsets);
  if (found.starts.back() != tokens && (tensor == "q" || !contents.Has(offsets))) {  // K and V may have spare rows.
    throw InputError("{} has {} tokens, but {} gives {}", tensor, tokens, contents.Has(offsets) ? offsets : lengths,
                     found.starts.back());
  }
  for (size_t b = 0; b + 1 < found.starts.size(); ++b) {
    const int64_t room = found.starts[b + 1] - found.starts[b];
    if (!contents.Has(lengths)) found.lengths.push_back(room);
    if (found.lengths[b] > room)
      throw InputError("{}[{}] is {}, but {} leaves it {} tokens", lengths, b, found.lengths[b], offsets, room);
  }
  return found;
}

// Room for [B, H, longest, D].
Tensor Padded(DType dtype, const Lengths& lengths, int64_t heads, int64_t width) {
  const Lengths shape = {std::ssize(lengths), heads, lengths.empty() ? 0 : std::ranges::max(lengths), width};
  double elements = 1;
  for (const int64_t size : shape) elements *= static_cast<double>(std::max<int64_t>(size, 1));
  if (elements > limits::kElements)
    throw InputError("padded to the longest, the sequences have {:.3g} elements, and the limit is 2^30", elements);
  CheckMemory("padded to the longest, a tensor", elements * static_cast<double>(SizeOf(dtype)));
  return Tensor::Zeros(dtype, shape);
}

// [T, H, D] or [T, H] as [B, H, S, D].
Tensor Unpacked(const Tensor& packed, const Sequences& sequences) {
  Tensor padded = Padded(packed.dtype, sequences.lengths, packed.shape[1], packed.shape[2]);
  for (int64_t b = 0; b < padded.shape[0]; ++b) {
    Copy(packed.Slice(0, sequences.starts[b], sequences.lengths[b]), Tokens(padded, b, sequences.lengths[b]));
  }
  return padded;
}

// Entries past a sequence's end are never read, so they may hold anything.
Tensor Gathered(const Tensor& pool, const Tensor& table, const Lengths& lengths) {
  const int64_t size = pool.shape[1];
  Tensor padded = Padded(pool.dtype, lengths, pool.shape[2], pool.shape[3]);
  for (int64_t b = 0; b < padded.shape[0]; ++b) {
    for (int64_t first = 0; first < lengths[b]; first += size) {
      const double page = table.Get(b, first / size);
      if (page < 0 || page >= static_cast<double>(pool.shape[0]))
        throw InputError("block_table[{},{}] is {}, but the cache has {} pages", b, first / size, page, pool.shape[0]);
      const int64_t count = std::min(size, lengths[b] - first);
      Copy(pool.Slice(0, static_cast<int64_t>(page), 1).Slice(1, 0, count).Transposed(1, 2),
           padded.Slice(0, b, 1).Slice(2, first, count));
    }
  }
  return padded;
}

void ReadPages(Contents& contents, Call& call) {
  constexpr std::string_view kAxes = "[pages, page size, Hkv, D]";
  Attention& a = call.attention;
  const Tensor k = contents.Shaped("k_cache", {kAnySize, kAnySize, kAnySize, a.head_dim()}, kAxes);
  const Tensor v = contents.Shaped("v_cache", {k.shape[0], k.shape[1], k.shape[2], kAnySize}, kAxes);
  const Tensor table = contents.Shaped("block_table", {a.batch(), kAnySize}, "[B, pages of a sequence]");
  CheckKeyType(contents, "k_cache", k, a);
  CheckKeyType(contents, "v_cache", v, a);
  CheckIntegers("block_table", table);
  const double slots =
      std::min(static_cast<double>(table.shape[1]) * static_cast<double>(k.shape[1]), limits::kElements);
  a.kv_lens = contents.Indices("kv_lens", a.batch(), static_cast<int64_t>(slots), "the slots in a row of block_table");
  a.k = Gathered(k, table, a.kv_lens);
  a.v = Gathered(v, table, a.kv_lens);
  ReadKeyScales(contents, a, {{k.shape[0], k.shape[1], k.shape[2]}, 2, [&](const Tensor& x) {
                                return Gathered(x, table, a.kv_lens);
                              }});
  call.storage.page_size = std::max<int64_t>(k.shape[1], 1);
}

void ReadPackedKeys(Contents& contents, Attention& a, Outputs& outputs) {
  const Tensor k = contents.Shaped("k", {kAnySize, kAnySize, a.head_dim()}, "[tokens, Hkv, D]");
  const Tensor v = contents.Shaped("v", {k.shape[0], k.shape[1], kAnySize}, "[tokens, Hkv, Dv]");
  CheckKeyType(contents, "k", k, a);
  CheckKeyType(contents, "v", v, a);
  const Sequences keys = ReadSequences(contents, "cu_seqlens_k", "kv_lens", a.batch(), k.shape[0], "k");
  a.kv_lens = keys.lengths;
  a.k = Unpacked(k, keys);
  a.v = Unpacked(v, keys);
  for (const auto& [id, like] : {std::pair(kDk, k), {kDv, v}}) {
    if (contents.Has(kOutputs[id].name))
      outputs[id] = Unpacked(contents.Shaped(kOutputs[id].name, like.Shape(), "[tokens, Hkv, channels]"), keys);
  }
  ReadKeyScales(contents, a, {{k.shape[0], k.shape[1]}, 1, [&](const Tensor& x) { return Unpacked(x, keys); }});
}

}  // namespace

void ReadPacked(Contents& contents, Recording& recording) {
  Attention& a = recording.call.attention;
  const Tensor q = contents.Shaped("q", {kAnySize, kAnySize, kAnySize}, "[tokens, H, D]");
  const int64_t tokens = q.shape[0], heads = q.shape[1];
  const Sequences queries = ReadSequences(contents, "cu_seqlens_q", "q_lens", kAnySize, tokens, "q");
  a.q_lens = queries.lengths;
  a.q = Unpacked(q, queries);
  CheckQueryType(contents, a);
  recording.call.storage.form == Form::kPaged ? ReadPages(contents, recording.call)
                                              : ReadPackedKeys(contents, a, recording.outputs);
  a.q_scales = ReadScales(contents, "q", a.q, a.kv_heads(),
                          {{tokens, heads}, 1, [&](const Tensor& x) { return Unpacked(x, queries); }});

  if (contents.Has("dout"))
    a.dout = Unpacked(contents.Shaped("dout", {tokens, heads, a.v_dim()}, "[tokens, H, Dv]"), queries);
  for (const Output& output : kOutputs) {
    if (!contents.Has("out") || !contents.Has(output.name) || output.rows != Output::kByQuery) continue;
    const Tensor packed = output.has_channels || contents.Get(output.name).rank == 3
                              ? contents.Shaped(output.name, {tokens, heads, a.Width(output)},
                                                output.id == kDq      ? "[tokens, H, D]"
                                                : output.has_channels ? "[tokens, H, Dv]"
                                                                      : "[tokens, H, 1]")
                              : contents.Shaped(output.name, {heads, tokens}, "[H, tokens]").Transposed(0, 1);
    recording.outputs[output.id] = Unpacked(packed, queries);
    recording.outputs[output.id].rank = output.has_channels ? 4 : 3;
  }
}

}  // namespace attnfuzz
