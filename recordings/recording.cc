#include "recordings/recording.h"

#include <algorithm>
#include <cmath>

#include "base/limits.h"
#include "base/words.h"
#include "cases/recipe/case_text.h"
#include "cases/recipe/fields.h"
#include "cases/recipe/footprint.h"
#include "cases/values/expand.h"
#include "cases/values/per_head.h"
#include "recordings/names.h"
#include "recordings/option_tensors.h"
#include "recordings/quantized.h"
#include "recordings/sequences.h"

namespace attnfuzz {
namespace {

constexpr const char* kBitsHint = "; if these are the bits of 16-bit floats, give the metadata dtype, such as bf16";

Form FormOf(Contents& contents, Layout layout) {
  if (const auto form = contents.Setting("form")) return static_cast<Form>(*form);
  if (contents.Has("block_table")) return Form::kPaged;
  if (contents.Has("k_cache") || contents.Has("v_cache"))
    return contents.Has("k") || contents.Has("v") ? Form::kCache : Form::kDecode;
  if (contents.Has("cu_seqlens_q") || contents.Has("cu_seqlens_k")) return Form::kPacked;
  if (contents.Has("blocks")) return Form::kSparse;
  if (!contents.Has("q_lens") && !contents.Has("kv_lens")) return Form::kDense;
  return contents.Get("q").rank == 3 && layout != Layout::kBSH ? Form::kPacked : Form::kPadded;
}

void CheckSizes(const Attention& a, const Outputs& outputs) {
  if (a.kv_heads() == 0 ? a.q_heads() != 0 : a.q_heads() % a.kv_heads() != 0) {
    throw InputError("the {} heads of q cannot be split evenly over the {} of k; is the layout right?", a.q_heads(),
                     a.kv_heads());
  }
  const double scores = static_cast<double>(a.batch() * a.q_heads() * a.q.shape[2]) * static_cast<double>(a.k.shape[2]);
  if (scores > limits::kScores) throw InputError("the call has {:.3g} scores, and the limit is 2^42", scores);
  for (const Output& output : kOutputs) {
    const Tensor& tensor = outputs[output.id];
    if (!IsFloat(tensor.dtype))
      throw InputError("{} holds {}, not floats{}", output.name, Name(tensor.dtype), kBitsHint);
    if (tensor && !output.dtype && tensor.dtype != a.dtype() && SizeOf(tensor.dtype) <= SizeOf(a.dtype()))
      throw InputError("{} is {}, but should be {} like q, or wider", output.name, Name(tensor.dtype), Name(a.dtype()));
  }
}

void CheckBackward(const Call& call) {
  CheckInputType("dout", call.attention.dout, call.attention);
  if (!HasBackward(call.storage.form) || call.attention.k_scales || call.storage.v_in_k) {
    throw InputError(
        "a call with a cache, pages, codes or V inside K has no backward pass; --ignore dout judges its forward pass");
  }
}

Causal ReadCausal(const Contents& contents, const Attention& a) {
  const std::string word = Lowercase(contents.Text("causal").value_or(""));
  if (word == "0" || word == "no") return Causal::kNone;
  if (word != "true" && word != "1" && word != "yes")
    return static_cast<Causal>(contents.Setting("causal").value_or(0));
  for (int64_t b = 0; b < a.batch(); ++b) {
    if (a.QLen(b) == a.KvLen(b)) continue;
    throw InputError(
        "causal '{}' is ambiguous with {} queries and {} keys: say top_left (as in PyTorch) or "
        "bottom_right (as in flash_attn)",
        word, a.QLen(b), a.KvLen(b));
  }
  return Causal::kTopLeft;
}

// A setting that the call does not use is not read, so it may hold anything. Whether it is used may depend on another.
Options ReadSettings(const Contents& contents, const Attention& a) {
  Case c{.options = {.causal = ReadCausal(contents, a)}, .alibi = a.alibi_slopes ? Alibi::kUsual : Alibi::kNone};
  for (int pass = 0; pass < 2; ++pass) {
    for (const Field& field : OptionFields()) {
      if (field.name != "causal" && field.AppliesTo(c))
        field.set(c, contents.Setting(field.name).value_or(field.Default(c)));
    }
  }
  return c.options;
}

// Missing axes are added in front, as in PyTorch. The mask of a cache may span all its slots.
Tensor ReadMask(Contents& contents, const Call& call) {
  const Attention& a = call.attention;
  const Tensor& given = contents.Get("mask");
  if (!IsFloat(given.dtype) && given.dtype != DType::kBool) {
    throw InputError(
        "mask holds integers, which could mean either polarity; save it as bool (True attends) or as floats to add");
  }
  Tensor mask = given;
  std::rotate(mask.shape.begin(), mask.shape.begin() + given.rank, mask.shape.end());
  std::rotate(mask.strides.begin(), mask.strides.begin() + given.rank, mask.strides.end());
  mask.rank = 4;
  if (call.storage.capacity > 1 && mask.shape[3] == call.storage.capacity) mask = mask.Slice(3, 0, a.k.shape[2]);
  const int64_t full[] = {a.batch(), a.q_heads(), a.q.shape[2], a.k.shape[2]};
  if (!std::ranges::equal(mask.shape, full, [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; })) {
    throw InputError("mask has shape {}, which does not broadcast to [B, H, Sq, Sk] = [{}, {}, {}, {}]",
                     given.ShapeText(), full[0], full[1], full[2], full[3]);
  }
  return mask;
}

void CopyBlockList(const Tensor& from, const Tensor& to, int64_t b, int64_t h, int64_t row) {
  double previous = -1;
  for (int64_t n = 0; n < from.shape[3]; ++n) {
    const double given = from.Get(b, h, row, n), block = given == -1 ? kNoBlock : given;
    if (block != kNoBlock && (block <= previous || block >= static_cast<double>(from.shape[3]))) {
      throw InputError(
          "blocks[{},{},{},{}] is {}, but each row should list blocks below {} in rising order, then "
          "padding of 65535 or -1",
          b, h, row, n, given, from.shape[3]);
    }
    Store(DType::kU16, to.At(b, h, row, n), previous = block);
  }
}

void ReadBlocks(Contents& contents, Attention& a) {
  a.block_q = static_cast<int64_t>(contents.Setting("block_q").value_or(0));
  a.block_k = static_cast<int64_t>(contents.Setting("block_k").value_or(0));
  if (a.block_q == 0 || a.block_k == 0) throw InputError("form sparse needs the metadata block_q and block_k");
  const int64_t rows = (a.q.shape[2] + a.block_q - 1) / a.block_q, columns = (a.k.shape[2] + a.block_k - 1) / a.block_k;
  if (columns >= kNoBlock) throw InputError("there are {} key blocks, and the limit is 65534", columns);
  const Tensor given = contents.Shaped("blocks", {a.batch(), a.q_heads(), rows, columns},
                                       "[B, H, ceil(Sq / block_q), ceil(Sk / block_k)]");
  CheckIntegers("blocks", given);
  a.blocks = Tensor::Uninitialized(DType::kU16, given.Shape());
  for (int64_t n = 0; columns > 0 && n < a.batch() * a.q_heads() * rows; ++n) {
    CopyBlockList(given, a.blocks, n / rows / a.q_heads(), n / rows % a.q_heads(), n % rows);
  }
}

std::optional<Case> ReadExportedCase(const Contents& contents, const Attention& a) {
  const std::optional<std::string> text = contents.Text("attnfuzz_case");
  if (!text) return std::nullopt;
  Case c = Within("attnfuzz_case", [&] { return ParseCase(*text); });
  c.backward &= static_cast<bool>(a.dout);
  Normalize(c);
  // The sizes come first, so that a small file cannot ask for a large case.
  double mask = a.mask ? 1 : 0;
  for (const int64_t size : a.mask.shape) mask *= static_cast<double>(std::max<int64_t>(size, 1));
  const int64_t keys = c.kv_len + (c.storage.form == Form::kPadded ? c.storage.spare_keys : 0);
  const bool alike = std::array{c.batch, c.q_heads, c.q_len, c.head_dim} == a.q.shape &&
                     std::array{c.batch, c.kv_heads, keys, c.VDim()} == a.v.shape && MaskElements(c) <= mask &&
                     (c.storage.form != Form::kSparse || (c.block_q == a.block_q && c.block_k == a.block_k)) &&
                     (c.indices == KeyLists::kNone || c.top_k == a.indices.shape[2]) &&
                     c.storage.invalid == Invalid::kNone && c.recording == 0;
  const bool freed = c.storage.freed_pages;
  return alike && HashInputs(Expand(c).attention, freed) == HashInputs(a, freed) ? std::optional(c) : std::nullopt;
}

Scales OfSequence(Scales scales, int64_t b) {
  if (scales) scales.values = scales.values.Slice(0, b, 1);
  return scales;
}

Alibi AlibiOf(const Tensor& slopes, Case c) {
  if (slopes.rank == 2) return Alibi::kPerSequence;
  c.alibi = Alibi::kUsual;
  return HashElements(slopes) == HashElements(MakeSlopes(c)) ? Alibi::kUsual : Alibi::kUnequal;
}

}  // namespace

void CheckInputType(const std::string& name, const Tensor& tensor, const Attention& a) {
  if (tensor.dtype > DType::kBF16) {
    throw InputError("{} is {}, but attention is judged in f16, bf16 or f32{}", name, Name(tensor.dtype),
                     IsFloat(tensor.dtype)      ? "; save the inputs in the kernel's type, or give the metadata dtype"
                     : SizeOf(tensor.dtype) > 1 ? kBitsHint
                                                : "");
  }
  if (tensor.dtype != a.out_dtype) {
    throw InputError("{} is {}, but {} is {}", name, Name(tensor.dtype), IsFloat(a.q.dtype) ? "q" : "dtype",
                     Name(a.out_dtype));
  }
}

void CheckQueryType(const Contents& contents, Attention& a) {
  const bool is_fp8 = a.q.dtype == DType::kE4M3 || a.q.dtype == DType::kE5M2;
  const std::optional<double> dtype = is_fp8 ? contents.Setting("dtype") : std::nullopt;
  a.out_dtype = dtype ? static_cast<DType>(*dtype) : a.q.dtype;
  if (!dtype) CheckInputType("q", a.q, a);
}

void CheckKeyType(const Contents& contents, const std::string& name, const Tensor& tensor, const Attention& a) {
  if (contents.Setting("kv_dtype").value_or(0) == 0) CheckInputType(name, tensor, a);
}

Recording ToRecording(Arrays arrays, const Metadata& overrides, Parts parts) {
  std::vector<std::string> ignored;
  const bool is_captured = arrays.metadata.contains("kernel") && arrays.metadata["kernel"] == "captured";
  for (const auto& [name, text] : overrides) Override(arrays, PlainName(name), text);
  NameScales(arrays, ignored);
  Arrays known = KnownArrays(arrays, ignored);
  if (parts == Parts::kAll) RefuseUnmodelled(arrays);
  const bool had_dropout = is_captured && !known.tensors.contains("out");
  arrays = std::move(known);
  UnpackArrays(arrays);
  if (parts == Parts::kInputs)
    std::erase_if(arrays.tensors, [](const auto& entry) { return FindOutput(entry.first).has_value(); });
  // Gradients cannot be judged without dout, and dout asks nothing without them.
  const bool is_whole = arrays.tensors.contains("dout") && (parts == Parts::kInputs || HasGradient(arrays));
  for (const char* name : {"dout", "dq", "dk", "dv", "dsinks"})
    if (!is_whole && arrays.tensors.erase(name) > 0) ignored.emplace_back(name);
  const bool is_latent = AddLatentValues(arrays);
  Contents contents(std::move(arrays));
  Recording recording{.kernel = contents.Text("kernel").value_or(""),
                      .allow = contents.Text("allow").value_or(""),
                      .empty_rows = contents.Text("empty_rows").value_or(""),
                      .ignored = ignored,
                      .had_dropout = had_dropout};
  Attention& a = recording.call.attention;
  Storage& storage = recording.call.storage;
  storage.layout = static_cast<Layout>(contents.Setting("layout").value_or(0));
  if (is_latent && storage.layout == Layout::kBSH)
    throw InputError("layout BSH cannot hold head_dim_v without the tensor v");
  storage.form = FormOf(contents, storage.layout);
  if (storage.form != Form::kDecode && storage.form != Form::kCache && contents.Text("start_pos"))
    recording.ignored.emplace_back("start_pos");
  const bool packed = IsPacked(storage.form);
  (packed ? ReadPacked : ReadBatched)(contents, recording);
  if (parts == Parts::kAll && !had_dropout) contents.Get("out");  // Throws if it is missing.
  CheckSizes(a, recording.outputs);
  if (std::ranges::count(a.q_lens, a.q.shape[2]) == a.batch()) a.q_lens.clear();
  if (std::ranges::count(a.kv_lens, a.k.shape[2]) == a.batch()) a.kv_lens.clear();

  ReadOptionTensors(contents, recording.call);
  if (a.dout) CheckBackward(recording.call);
  if (a.sinks && contents.Has("dsinks")) recording.outputs[kDsinks] = contents.Shaped("dsinks", {a.q_heads()}, "[H]");
  if (!IsFloat(recording.outputs[kDsinks].dtype))
    throw InputError("dsinks holds {}, not floats", Name(recording.outputs[kDsinks].dtype));
  a.options = ReadSettings(contents, a);
  if (contents.Has("mask")) a.mask = ReadMask(contents, recording.call);
  if (storage.form == Form::kSparse) ReadBlocks(contents, a);
  contents.CheckAllUsed(GetField("form").Text(static_cast<double>(storage.form)));
  recording.exported_from = ReadExportedCase(contents, a);
  return recording;
}

uint64_t HashInputs(const Attention& a, bool from_window) {
  const auto whole = [](auto value) { return static_cast<int64_t>(value); };
  const int64_t options[] = {whole(a.dtype()),
                             a.batch(),
                             a.q_heads(),
                             a.kv_heads(),
                             a.head_dim(),
                             a.v_dim(),
                             whole(a.options.causal),
                             a.options.window_left,
                             a.options.window_right,
                             whole(a.options.window_align),
                             a.block_q,
                             a.block_k,
                             std::bit_cast<int64_t>(a.Scale())};
  uint64_t hash = HashBytes(options, sizeof options);
  // That array is part of stored ids. Any other option counts by name, and only where it is used.
  for (const auto& [field, value] : OptionsInUse(a.options)) {
    if (field->Is(Field::kPlain) || field->name.starts_with("window_")) continue;
    hash = HashBytes(&value, sizeof value, HashBytes(field->name.data(), field->name.size(), hash));
  }
  if (a.mask) hash = HashElements(a.mask, HashBytes(a.mask.shape.data(), sizeof a.mask.shape, hash));
  hash = HashElements(a.blocks, hash);
  if (a.alibi_slopes) hash = HashElements(a.alibi_slopes, hash + 1);
  if (a.sinks) hash = HashElements(a.sinks, hash + 2);
  for (int64_t b = 0; b < a.batch(); ++b) {
    if (a.indices) hash = HashElements(a.indices.Slice(0, b, 1).Slice(1, 0, a.QLen(b)), hash + 3);
    hash = HashElements(a.q.Slice(0, b, 1).Slice(2, 0, a.QLen(b)), hash);
    if (a.dout) hash = HashElements(a.dout.Slice(0, b, 1).Slice(2, 0, a.QLen(b)), hash + 4);
    const int64_t first = from_window ? std::min(a.Reach(b).begin, a.KvLen(b)) : 0;
    for (const Tensor* keys : {&a.k, &a.v})
      hash = HashElements(keys->Slice(0, b, 1).Slice(2, first, a.KvLen(b) - first), hash);
    hash = HashScales(OfSequence(a.q_scales, b).Tokens(0, a.QLen(b)), hash);
    for (const Scales* scales : {&a.k_scales, &a.v_scales})
      hash = HashScales(OfSequence(*scales, b).Tokens(first, a.KvLen(b) - first), hash);
  }
  return hash;
}

Case CaseOf(const Recording& recording) {
  if (recording.exported_from) return *recording.exported_from;
  const Attention& a = recording.call.attention;
  Case c{.dtype = a.dtype(),
         .batch = a.batch(),
         .q_heads = a.q_heads(),
         .kv_heads = a.kv_heads(),
         .q_len = a.q_lens.empty() ? a.q.shape[2] : std::ranges::max(a.q_lens),
         .kv_len = a.kv_lens.empty() ? a.k.shape[2] : std::ranges::max(a.kv_lens),
         .head_dim = a.head_dim(),
         .options = a.options,
         .v_dim = a.v_dim(),
         .q_lens = a.q_lens,
         .kv_lens = a.kv_lens,
         .kv_dtype = a.k_scales.encoded,
         .q_dtype = a.q_scales.encoded,
         .scales_per = ScalesPerOf(a),
         .backward = static_cast<bool>(a.dout),
         .storage = recording.call.storage};
  if (c.storage.form == Form::kDecode && c.q_len != 1) c.storage.form = Form::kPadded;
  if (a.mask) c.mask = a.mask.dtype == DType::kBool ? MaskKind::kBool : MaskKind::kAdditive;
  if (a.blocks) {
    c.block_q = a.block_q;
    c.block_k = a.block_k;
  }
  if (a.indices) std::tie(c.indices, c.top_k) = std::pair(KeyLists::kMixed, a.indices.shape[2]);
  if (a.alibi_slopes) c.alibi = AlibiOf(a.alibi_slopes, c);
  if (a.sinks)
    c.sinks = HashElements(a.sinks.As(DType::kF16).As(DType::kBF16).As(DType::kF32)) == HashElements(a.sinks)
                  ? Sinks::kNear
                  : Sinks::kPrecise;
  Normalize(c);
  return c;
}

}  // namespace attnfuzz
