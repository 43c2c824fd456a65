#include "recordings/quantized.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/limits.h"
#include "base/words.h"
#include "cases/recipe/fields.h"
#include "recordings/names.h"

namespace attnfuzz {
namespace {

using Shape = std::vector<int64_t>;

Tensor* Find(Arrays& arrays, const std::string& name) {
  const auto found = arrays.tensors.find(name);
  return found == arrays.tensors.end() ? nullptr : &found->second;
}

// `tensor` is row-major.
Tensor Reshaped(Tensor tensor, const Shape& shape) {
  tensor.rank = static_cast<int>(shape.size());
  tensor.shape.fill(1);
  tensor.strides.fill(0);
  for (int64_t axis = tensor.rank - 1, stride = 1; axis >= 0; stride *= std::max<int64_t>(shape[axis--], 1))
    std::tie(tensor.shape[axis], tensor.strides[axis]) = std::tie(shape[axis], stride);
  return tensor;
}

// The name of the tensor that holds the codes of q, k or v, if any does.
std::string StoredName(const Arrays& arrays, const std::string& operand) {
  return arrays.tensors.contains(operand + "_cache") ? operand + "_cache" : operand;
}

// By the metadata, or else by the tensor's type.
Encoded EncodedOf(const Arrays& arrays, const std::string& operand) {
  const std::string setting = operand == "q" ? "q_dtype" : "kv_dtype",
                    name = StoredName(arrays, operand == "q" ? "q" : "k");
  if (const auto text = arrays.metadata.find(setting); text != arrays.metadata.end() && !Trim(text->second).empty()) {
    const std::optional<DType> dtype = ParseDType(text->second);
    const double word = (dtype && IsFloat(*dtype)) || dtype == DType::kU8 ? 0 : GetField(setting).Parse(text->second);
    if (word != 0) return static_cast<Encoded>(word);
  }
  const DType dtype = arrays.tensors.contains(name) ? arrays.tensors.at(name).dtype : DType::kF32;
  if (dtype == DType::kU8) {
    throw InputError("{} holds bare bytes; give the metadata {}, one of {}", name, setting,
                     fmt::join(std::span(GetField(setting).words).subspan(1), ", "));
  }
  if (dtype == DType::kI8 && operand != "q") return Encoded::kI8;
  return dtype == DType::kE4M3 ? Encoded::kE4M3 : dtype == DType::kE5M2 ? Encoded::kE5M2 : Encoded::kNo;
}

// Bare bytes are its bits, and a wider type holds its values.
Tensor InByteType(const std::string& name, Tensor tensor, DType dtype, const std::string& setting) {
  if (SizeOf(tensor.dtype) > 1) return Narrowed(name, tensor, dtype, setting);
  if (tensor.dtype != dtype && tensor.dtype != DType::kU8)
    throw InputError("{} is {}, but {} needs {}", name, Name(tensor.dtype), setting, Name(dtype));
  tensor.dtype = dtype;
  return tensor;
}

void UnpackCodes(Arrays& arrays, const std::string& name, const std::string& scales, const Encoding& encoding) {
  Tensor* stored = Find(arrays, name);
  if (stored == nullptr) return;
  if (encoding.block == 0) {
    *stored = InByteType(name, *stored, encoding.code, name == "q" ? "q_dtype" : "kv_dtype");
    return;
  }
  if (stored->dtype != DType::kU8 && stored->dtype != DType::kI8)
    throw InputError("{} is {}, but kv_dtype {} is packed into bytes (u8)", name, Name(stored->dtype), encoding.name);
  if (const int64_t bytes = stored->shape[stored->rank - 1]; bytes % encoding.block_bytes != 0) {
    throw InputError("the {} bytes in a row of {} do not fill the blocks of kv_dtype {}, which take {} for {} channels",
                     bytes, name, encoding.name, encoding.block_bytes, encoding.block);
  }
  if (encoding.holds_scale && Find(arrays, scales) != nullptr)
    throw InputError("the blocks of kv_dtype {} hold their scales, so it takes no {}", encoding.name, scales);
  arrays.CheckRoom(3 * static_cast<double>(stored->Count()));
  const auto [codes, held] = UnpackedCodes(*stored, encoding);
  *stored = codes;
  if (held) arrays.tensors[scales] = held;
  if (Tensor* own = Find(arrays, scales); own != nullptr && !held) {
    const bool is_lone = own->dtype == DType::kF32 && own->Count() == 1 && encoding.has_global_scale;
    if (is_lone)
      throw InputError("{} holds the scales of the blocks; give one for all as {}_global_scale", scales, name[0]);
    *own = InByteType(scales, *own, encoding.scale, fmt::format("the type of {}'s scales", encoding.name));
  }
}

// One number may come as metadata.
void MakeTensor(Arrays& arrays, const std::string& name) {
  const auto text = arrays.metadata.find(name);
  if (text == arrays.metadata.end()) return;
  const std::string word = Lowercase(Trim(text->second));
  arrays.metadata.erase(text);
  if (word.empty() || word == "none" || word == "null") return;
  const std::optional<double> number = ParseNumber(word);
  if (!number) throw InputError("{} must be a tensor or a finite number, not '{}'", name, Excerpt(word));
  if (Find(arrays, name) != nullptr) throw InputError("{} is given twice, as a tensor and as metadata", name);
  Store(DType::kF32, (arrays.tensors[name] = Tensor::Uninitialized(DType::kF32, {1})).data, *number);
}

template <typename Map>
void Rename(Map& map, const std::string& from, const std::string& to) {
  auto entry = map.extract(from);
  if (entry.empty()) return;
  entry.key() = to;
  if (!map.insert(std::move(entry)).inserted) throw InputError("{} and {} mean the same: give one", from, to);
}

const Tensor& GivenScales(Contents& contents, const std::string& name, const std::string& operand,
                          const Encoding& encoding) {
  if (!contents.Has(name)) {
    throw InputError("{} is {}, but its scale {} is missing{}", operand, encoding.name, name,
                     encoding.block == 0 || name.ends_with("global_scale") ? "; give 1 if the kernel used none" : "");
  }
  const Tensor& given = contents.Get(name);
  if (IsInteger(given.dtype) ? given.Count() != 1 : given.dtype == DType::kBool)
    throw InputError("{} holds {}, not floats", name, Name(given.dtype));
  return given;
}

// [B or 1, heads], in which `heads` divides those of the codes.
void SetByHead(const Tensor& given, const Scales& scales) {
  const auto& [batch, heads, tokens, blocks] = scales.values.shape;
  for (int64_t n = 0; n < batch * heads; ++n) {
    Store(DType::kF32, scales.values.At(n / heads, n % heads),
          given.Get(given.shape[0] == 1 ? 0 : n / heads, n % heads * given.shape[1] / heads));
  }
}

// As [B or 1, heads], if it has a number for each head. Axes of size 1 may stand for the tokens and channels.
std::optional<Tensor> ByHead(const Tensor& given, const Tensor& codes, int64_t kv_heads,
                             const Arrangement& arrangement) {
  const bool is_batched = arrangement.rows.size() == 3 && arrangement.rows[0] == codes.shape[0];
  for (const int64_t heads : {kv_heads, codes.shape[1], int64_t{1}}) {
    for (const int64_t batch : {codes.shape[0], int64_t{1}}) {
      Shape broadcast(arrangement.rows.size() + 1, 1);
      broadcast[0] = batch;
      broadcast[arrangement.heads_axis] = heads;
      const bool fits = given.Shape() == Shape{batch, heads} || (batch == 1 && given.Shape() == Shape{heads}) ||
                        ((is_batched || batch == 1) && given.Shape() == broadcast);
      if (fits) return Reshaped(given, {batch, heads});
    }
  }
  return std::nullopt;
}

// With the axes of its codes, if it has `count` numbers for each of their rows.
std::optional<Tensor> ByRow(const Tensor& given, const Arrangement& arrangement, int64_t count) {
  Shape shape = arrangement.rows, merged = shape;
  merged.back() *= count;  // Without an axis for a single number, or in layout BSH.
  shape.push_back(count);
  return given.Shape() == shape || given.Shape() == merged ? std::optional(Reshaped(given, shape)) : std::nullopt;
}

}  // namespace

void NameScales(Arrays& arrays, std::vector<std::string>& ignored) {
  for (const std::string operand : {"q", "k", "v"}) {
    const std::string name = operand + "_descale";
    const KnownName& known = *std::ranges::find(KnownNames(), name, &KnownName::name);
    std::string given = name;
    for (const std::string& alias : Split(known.aliases, " ")) {
      if (arrays.tensors.contains(alias) || arrays.metadata.contains(alias)) given = alias;
      Rename(arrays.tensors, alias, name);
      Rename(arrays.metadata, alias, name);
    }
    MakeTensor(arrays, name);
    MakeTensor(arrays, operand + "_global_scale");
    const Tensor* scales = Find(arrays, name);
    if (scales == nullptr || EncodedOf(arrays, operand) != Encoded::kNo) continue;
    for (int64_t n = 0; n < scales->Count(); ++n) {
      if (Load(scales->dtype, scales->data + n * SizeOf(scales->dtype)) == 1) continue;
      throw InputError(
          "'{0}' stands for a scale of quantized values, but {1} holds no codes: record those as the kernel got "
          "them; if the kernel never got the scale, pass --ignore {0}",
          given, operand);
    }
    arrays.tensors.erase(name);
    ignored.push_back(given);
  }
}

void UnpackArrays(Arrays& arrays) {
  const Encoded keys = EncodedOf(arrays, "k"), queries = EncodedOf(arrays, "q");
  arrays.metadata["kv_dtype"] = GetField("kv_dtype").Text(static_cast<double>(keys));
  if (keys == Encoded::kNo && queries != Encoded::kNo)
    throw InputError("q is {}, which is judged only beside a quantized k and v", EncodingOf(queries).name);
  if (keys == Encoded::kNo) return;
  for (const std::string operand : {"k", "v"}) {
    UnpackCodes(arrays, StoredName(arrays, operand), operand + "_descale", EncodingOf(keys));
    UnpackCodes(arrays, operand + "_cache_after", operand + "_descale_after", EncodingOf(keys));
  }
  if (queries == Encoded::kNo) return;
  UnpackCodes(arrays, "q", "q_descale", EncodingOf(queries));
  if (arrays.metadata.contains("dtype")) return;
  const Tensor* out = Find(arrays, "out");
  if (out == nullptr || out->dtype > DType::kBF16)
    throw InputError("q is {}, so the metadata dtype must give the type of the kernel's output",
                     EncodingOf(queries).name);
  arrays.metadata["dtype"] = Name(out->dtype);
}

Scales ReadScales(Contents& contents, const std::string& operand, const Tensor& codes, int64_t kv_heads,
                  const Arrangement& arrangement, const std::string& ending) {
  if (SizeOf(codes.dtype) > 1) return {};
  const Encoded encoded = operand != "q"                ? static_cast<Encoded>(contents.Setting("kv_dtype").value_or(0))
                          : codes.dtype == DType::kE4M3 ? Encoded::kE4M3
                                                        : Encoded::kE5M2;
  const Encoding& encoding = EncodingOf(encoded);
  if (codes.shape[3] % BlockOf(encoded) != 0) {
    throw InputError("the head size of {}, {}, does not fill the blocks of kv_dtype {}, which hold {} channels",
                     operand, codes.shape[3], encoding.name, encoding.block);
  }
  const std::string name = operand + "_descale" + ending;
  const Tensor given = GivenScales(contents, name, operand, encoding).As(encoding.scale);
  const auto said = contents.Setting("scales_per");
  const int64_t count = encoding.ScalesInRow(codes.shape[3]);
  const std::optional<Tensor> by_row = ByRow(given, arrangement, count);
  const bool must_be_by_row = encoding.block > 0 || (by_row && said == static_cast<double>(ScalesPer::kToken));
  const std::optional<Tensor> by_head = must_be_by_row ? std::nullopt : ByHead(given, codes, kv_heads, arrangement);

  Scales scales;
  if (!must_be_by_row && given.Count() == 1 && !(by_head && said == static_cast<double>(ScalesPer::kHead))) {
    scales = ScalesFor(encoded, ScalesPer::kTensor, codes.shape);
    Store(DType::kF32, scales.values.data, given.Get(0));
  } else if (by_head) {
    scales = ScalesFor(encoded, ScalesPer::kHead, codes.shape);
    SetByHead(*by_head, scales);
  } else if (by_row) {
    scales = {encoded, ScalesPer::kToken, arrangement.arrange(*by_row)};
  } else {
    const std::string shared = fmt::format("[1], [B, Hkv] = [{}, {}] or ", codes.shape[0], kv_heads);
    throw InputError("{} has shape {}, but should be {}[{}, {}], with a scale for each {}", name, given.ShapeText(),
                     encoding.block > 0 ? "" : shared, fmt::join(arrangement.rows, ", "), count,
                     encoding.block > 0 ? fmt::format("{} channels", encoding.block) : "token and head");
  }
  for (int64_t n = 0; !scales.IsPerToken() && n < given.Count(); ++n) {
    if (const double scale = Load(given.dtype, given.data + n * SizeOf(given.dtype)); !std::isfinite(scale))
      throw InputError("{} holds {}, which leaves no answer", name, scale);
  }
  if (!encoding.has_global_scale) return scales;
  const Tensor& global = GivenScales(contents, operand + "_global_scale", operand, encoding);
  if (global.Count() != 1 || !(global.Get(0) > 0 && global.Get(0) <= std::numeric_limits<float>::max()))
    throw InputError("{}_global_scale must be one positive number", operand);
  scales.global = static_cast<float>(global.Get(0));
  return scales;
}

void AddOperands(const Attention& attention, Arrays& arrays) {
  for (const OperandMembers& operand : kOperands) {
    const Scales& scales = attention.*operand.scales;
    const std::string name = operand.name;
    arrays.tensors[name] = Packed(attention.*operand.values, scales);
    if (!scales) continue;
    if (!scales.encoding().holds_scale) arrays.tensors[name + "_descale"] = scales.values;
    if (scales.encoding().has_global_scale) arrays.metadata[name + "_global_scale"] = fmt::to_string(scales.global);
  }
  if (!attention.k_scales) return;
  arrays.metadata["kv_dtype"] = attention.k_scales.encoding().name;
  arrays.metadata["dtype"] = Name(attention.dtype());
}

}  // namespace attnfuzz
