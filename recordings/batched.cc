// Recordings of the forms that keep a batch axis.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "cases/encodings/append.h"
#include "cases/encodings/quantize.h"
#include "recordings/quantized.h"
#include "recordings/sequences.h"

namespace attnfuzz {
namespace {

using Shape = std::vector<int64_t>;

// [B, S, H * D] as [B, H, S, D]. One of the two sizes in `shape` must be known.
Tensor SplitHeads(Contents& contents, const std::string& name, const Shape& shape) {
  const bool both = shape[1] != kAnySize && shape[3] != kAnySize;
  Tensor tensor = contents.Shaped(name, {shape[0], shape[2], both ? shape[1] * shape[3] : kAnySize}, "[B, S, H * D]");
  const int64_t merged = tensor.shape[2], known = std::max(shape[1], shape[3]);
  if (known <= 0 || merged % known != 0)
    throw InputError("{} has shape {}, but its last axis should be a multiple of {}", name, tensor.ShapeText(), known);
  const int64_t heads = shape[1] != kAnySize ? shape[1] : merged / known,
                width = shape[3] != kAnySize ? shape[3] : merged / known;
  tensor.rank = 4;
  tensor.shape = {tensor.shape[0], heads, tensor.shape[1], width};
  tensor.strides = {tensor.strides[0], width, tensor.strides[1], 1};
  return tensor;
}

// A tensor in the recording's layout as a view [B, H, S, D], whose sizes must match `shape`.
Tensor Batched(Contents& contents, const std::string& name, Layout layout, const Shape& shape) {
  if (layout == Layout::kBHSD) return contents.Shaped(name, shape, "[B, H, S, D] in layout BHSD");
  if (layout == Layout::kBSH && contents.Get(name).rank == 3) return SplitHeads(contents, name, shape);
  return contents.Shaped(name, {shape[0], shape[2], shape[1], shape[3]}, "[B, S, H, D] in layout BSHD")
      .Transposed(1, 2);
}

Tensor ReadQueries(Contents& contents, Layout layout) {
  Shape shape(4, kAnySize);
  if (layout == Layout::kBSH && contents.Get("q").rank == 3) {
    const std::optional<double> heads = contents.Setting("q_heads");
    if (!heads) throw InputError("layout BSH needs the metadata q_heads, to split the last axis");
    shape[1] = static_cast<int64_t>(*heads);
  }
  return Batched(contents, "q", layout, shape);
}

Arrangement ArrangementOf(const Tensor& batched, Layout layout) {
  const auto& [batch, heads, tokens, width] = batched.shape;
  if (layout == Layout::kBHSD) return {{batch, heads, tokens}, 1, std::identity()};
  return {{batch, tokens, heads}, 2, [](const Tensor& x) { return x.Transposed(1, 2); }};
}

Shape CacheLengths(Contents& contents, const Attention& a, bool appends) {
  const int64_t capacity = a.k.shape[2], tokens = appends ? a.q.shape[2] : 0;
  const std::optional<double> start = contents.Setting("start_pos");
  const int64_t end = start ? static_cast<int64_t>(*start) + a.q.shape[2] : capacity;
  if (end > capacity)
    throw InputError("start_pos and the new tokens need {} slots, but the cache has {}", end, capacity);
  if (!contents.Has("kv_lens")) {
    if (appends && !start) throw InputError("form cache needs the tensor kv_lens or the metadata start_pos");
    return Shape(a.batch(), end);
  }
  Shape lengths = contents.Indices("kv_lens", a.batch(), capacity, "the slots in k_cache");
  for (const int64_t length : lengths) {
    if (length < tokens) throw InputError("kv_lens has {}, but it counts the {} appended tokens too", length, tokens);
    if (start && length != end)
      throw InputError("kv_lens has {}, but start_pos and the new tokens make {}", length, end);
  }
  return lengths;
}

std::optional<std::string> CacheDamage(const std::string& name, const Tensor& got, const Tensor& want,
                                       const Attention& a) {
  if (HashElements(got) == HashElements(want)) return std::nullopt;
  const int64_t width = want.shape[3], slots = want.shape[2], heads = want.shape[1];
  for (int64_t n = 0; n < want.Count(); ++n) {
    const int64_t b = n / width / slots / heads, h = n / width / slots % heads, j = n / width % slots, d = n % width;
    const double is = got.Get(b, h, j, d), should = want.Get(b, h, j, d);
    if (is == should || (std::isnan(is) && std::isnan(should))) continue;  // Saving may change the bits of a NaN.
    const bool appended = j < a.KvLen(b) && j >= a.KvLen(b) - a.q.shape[2];
    return fmt::format("{}[{},{},{},{}] {}: it is {:.6g}, not {:.6g}", name, b, h, j, d,
                       appended ? "is wrong after the append" : "was changed", is, should);
  }
  return std::nullopt;
}

// The codes that the kernel made of the new tokens, in the cache that it left. Without an output to judge, any will do.
Operand AppendedCodes(Contents& contents, const Recording& recording, const std::string& name, const Tensor& added,
                      Operand& after) {
  const Attention& a = recording.call.attention;
  const int64_t tokens = added.shape[2];
  Scales scales = after.scales;
  if (!after.values) {
    if (contents.Has("out")) {
      throw InputError(
          "an append to a quantized cache needs the tensor {}_cache_after, since kernels round in their own ways",
          name);
    }
    if (scales.IsPerToken()) {
      scales.values = ScalesFor(scales.encoded, scales.per, added.shape).values;
      FitRowScales(added, scales);
    }
    return {Encode(added, scales), scales};
  }
  if (scales.IsPerToken()) {
    after.scales = ReadScales(contents, name, after.values, a.kv_heads(),
                              ArrangementOf(after.values, recording.call.storage.layout), "_after");
    if (!after.scales.IsPerToken()) throw InputError("{0}_descale_after should have the shape of {0}_descale", name);
    scales.values = LastTokens(a, after.scales.values, tokens);
  }
  return {LastTokens(a, after.values, tokens), scales};
}

// Makes the append that the kernel was to make, and compares the cache that the kernel left, if that was recorded.
void Append(Contents& contents, Recording& recording, const OperandMembers& operand) {
  Attention& a = recording.call.attention;
  const Layout layout = recording.call.storage.layout;
  const std::string name = operand.name;
  Tensor& cache = a.*operand.values;
  Scales& scales = a.*operand.scales;
  const Tensor added = Batched(contents, name, layout, {a.batch(), cache.shape[1], a.q.shape[2], cache.shape[3]});
  CheckInputType(name, added, a);
  Operand after{{}, scales};
  if (contents.Has(name + "_cache_after")) {
    after.values = Batched(contents, name + "_cache_after", layout, cache.Shape());
    CheckKeyType(contents, name + "_cache_after", after.values, a);
  }
  const Operand last = scales ? AppendedCodes(contents, recording, name, added, after) : Operand{added};
  cache = WithLastTokens(a, cache, last.values);
  if (scales.IsPerToken()) scales.values = WithLastTokens(a, scales.values, last.scales.values);
  if (!after.values || recording.damage) return;

  recording.damage = CacheDamage(name + "_cache", after.values, cache, a);
  if (!recording.damage && scales.IsPerToken())
    recording.damage = CacheDamage(name + "_descale", after.scales.values, scales.values, a);
  // V's own values do not decide a scale that it shares with K.
  const bool lies_in_k = name == "v" && scales && contents.Text("head_dim_v") && a.v_dim() <= a.head_dim() &&
                         HashElements(cache) == HashElements(a.k.Slice(3, 0, a.v_dim()));
  if (!recording.damage && scales && !lies_in_k) recording.damage = AppendFault(a, name + "_cache", added, last);
}

void ReadCache(Contents& contents, Recording& recording) {
  Attention& a = recording.call.attention;
  const bool appends = recording.call.storage.form == Form::kCache;
  a.kv_lens = CacheLengths(contents, a, appends);
  if (appends) {
    for (const OperandMembers& operand : std::span(kOperands).subspan(1)) Append(contents, recording, operand);
  }
  recording.call.storage.capacity = a.k.shape[2];
  const int64_t longest = a.kv_lens.empty() ? 0 : std::ranges::max(a.kv_lens);
  a.k = a.k.Slice(2, 0, longest);
  a.v = a.v.Slice(2, 0, longest);
  for (Scales* scales : {&a.k_scales, &a.v_scales}) *scales = scales->Tokens(0, longest);
}

}  // namespace

void ReadBatched(Contents& contents, Recording& recording) {
  Attention& a = recording.call.attention;
  const Form form = recording.call.storage.form;
  const Layout layout = recording.call.storage.layout;
  const bool cached = form == Form::kDecode || form == Form::kCache;
  const std::string k = cached ? "k_cache" : "k", v = cached ? "v_cache" : "v";
  a.q = ReadQueries(contents, layout);
  CheckQueryType(contents, a);
  a.k = Batched(contents, k, layout, {a.batch(), kAnySize, kAnySize, a.head_dim()});
  a.v = Batched(contents, v, layout, {a.batch(), a.kv_heads(), a.k.shape[2], kAnySize});
  CheckKeyType(contents, k, a.k, a);
  CheckKeyType(contents, v, a.v, a);
  a.q_scales = ReadScales(contents, "q", a.q, a.kv_heads(), ArrangementOf(a.q, layout));
  ReadKeyScales(contents, a, ArrangementOf(a.k, layout));
  if (cached) {
    ReadCache(contents, recording);
  } else if (form != Form::kDense) {
    if (contents.Has("q_lens")) a.q_lens = contents.Indices("q_lens", a.batch(), a.q.shape[2], "the rows of q");
    if (contents.Has("kv_lens")) a.kv_lens = contents.Indices("kv_lens", a.batch(), a.k.shape[2], "the rows of k");
  }

  if (contents.Has("dout")) a.dout = Batched(contents, "dout", layout, a.Shape(kOutputs[kOut]));
  for (const Output& output : kOutputs) {
    if (!contents.Has("out") || !contents.Has(output.name) || output.rows == Output::kByHead) continue;
    Shape shape = a.Shape(output);
    Tensor& tensor = recording.outputs[output.id];
    if (output.has_channels) {
      tensor = Batched(contents, output.name, layout, shape);
      continue;
    }
    if (contents.Get(output.name).rank == 4) shape.push_back(1);
    tensor = contents.Shaped(output.name, shape, shape.size() == 4 ? "[B, H, Sq, 1]" : "[B, H, Sq]");
    tensor.rank = 3;
  }
}

}  // namespace attnfuzz
