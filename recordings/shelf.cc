#include "recordings/shelf.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/limits.h"
#include "cases/recipe/case_text.h"
#include "recordings/quantized.h"
#include "recordings/reader.h"
#include "recordings/safetensors.h"

namespace attnfuzz {
namespace {

struct Place {
  std::string path, bytes;
};
std::map<uint64_t, Place> places;

// Padding may hold anything, and a case that is being shrunk may come to use it.
Tensor WithoutPadding(const Tensor& tensor, const std::vector<int64_t>& lengths) {
  if (lengths.empty()) return tensor;
  Tensor clean = Tensor::Zeros(tensor.dtype, tensor.Shape());
  for (int64_t b = 0; b < tensor.shape[0]; ++b)
    Copy(tensor.Slice(0, b, 1).Slice(2, 0, lengths[b]), clean.Slice(0, b, 1).Slice(2, 0, lengths[b]));
  return clean;
}

Scales WithoutPadding(Scales scales, const std::vector<int64_t>& lengths) {
  if (scales.IsPerToken()) scales.values = WithoutPadding(scales.values, lengths);
  return scales;
}

Attention TensorsOf(const Attention& a) {
  return {.q = WithoutPadding(a.q, a.q_lens),
          .k = WithoutPadding(a.k, a.kv_lens),
          .v = WithoutPadding(a.v, a.kv_lens),
          .mask = a.mask,
          .indices = a.indices,
          .alibi_slopes = a.alibi_slopes,
          .sinks = a.sinks,
          .q_scales = WithoutPadding(a.q_scales, a.q_lens),
          .k_scales = WithoutPadding(a.k_scales, a.kv_lens),
          .v_scales = WithoutPadding(a.v_scales, a.kv_lens),
          .out_dtype = a.out_dtype,
          .dout = a.dout ? WithoutPadding(a.dout, a.q_lens) : Tensor()};
}

// Part of the case format. Never 0, which stands for no recording.
uint64_t HashTensors(const Attention& a) {
  uint64_t hash = 0;
  for (const Tensor* tensor : {&a.q, &a.k, &a.v, &a.mask}) {
    if (!*tensor) continue;
    const auto& [b, h, rows, columns] = tensor->shape;
    const int64_t head[] = {static_cast<int64_t>(tensor->dtype), b, h, rows, columns};
    hash = HashElements(*tensor, HashBytes(head, sizeof head, hash));
  }
  for (const auto& [name, member] : kOptionTensors)
    if (a.*member) hash = HashElements(a.*member, HashBytes(name, std::strlen(name), hash));
  for (const OperandMembers& operand : kOperands) {
    Scales scales = a.*operand.scales;
    scales.per = {};  // The shape of a file's scales does not tell that where an axis has size 1.
    hash = HashScales(scales, hash);
  }
  return std::max<uint64_t>(HashElements(a.dout, hash), 1);
}

Attention Read(uint64_t hash) {
  const auto& [path, bytes] = places.at(hash);
  const Recording recording = bytes.empty() ? ReadRecording(path, {.parts = Parts::kInputs})
                                            : ToRecording(ParseSafetensors(bytes), {}, Parts::kInputs);
  Attention tensors = TensorsOf(recording.call.attention);
  if (HashTensors(tensors) != hash) tensors.dout = {};  // A case of release 1.0 is of the forward pass alone.
  if (HashTensors(tensors) != hash) throw InputError("{} now holds other values", path);
  return tensors;
}

Place& PlaceOf(uint64_t hash, std::optional<Attention> tensors = std::nullopt) {
  Shelve(hash, [hash] { return Read(hash); }, std::move(tensors));
  return places[hash];
}

// The options that CaseOf leaves out, or gives in a way that fewer kernels take.
void AddOptions(const Attention& a, Case& c) {
  if (c.options.scale && *c.options.scale == static_cast<float>(1 / std::sqrt(static_cast<double>(c.head_dim))))
    c.options.scale.reset();
  if (!a.mask) return;
  const int64_t full[] = {c.batch, c.q_heads, c.q_len, c.kv_len};
  for (int axis = 0; axis < 4; ++axis) c.mask_broadcast |= int64_t{a.mask.shape[axis] == 1 && full[axis] != 1} << axis;
  if (a.mask.dtype != c.dtype) c.mask_dtype = a.mask.dtype == DType::kF16 ? MaskType::kF16 : MaskType::kF32;
}

}  // namespace

Case ShelveFile(const fs::path& path) {
  const Recording recording = ReadRecording(path, {.parts = Parts::kInputs});
  if (recording.exported_from) return *recording.exported_from;
  const Attention& a = recording.call.attention;
  if (a.blocks) throw InputError("{} has a block list of its own, which only `judge` takes", path.string());
  Case c = CaseOf(recording);
  AddOptions(a, c);
  const Attention tensors = TensorsOf(a);
  c.recording = HashTensors(tensors);
  PlaceOf(c.recording, tensors).path = fs::absolute(path).lexically_normal();
  Normalize(c);
  return Within(path.string(), [&] { return ParseCase(CaseLine(c)); });  // Which checks the limits of a case.
}

void ShelvePath(uint64_t hash, const std::string& path) { PlaceOf(hash).path = path; }
void ShelveBytes(uint64_t hash, std::string bytes) { PlaceOf(hash).bytes = std::move(bytes); }

std::optional<std::string> ShelfProblem(uint64_t hash) {
  try {
    Shelved(hash);
    return std::nullopt;
  } catch (const InputError& error) {
    return error.what();
  }
}

std::string ShelvedPath(uint64_t hash) { return places.contains(hash) ? places[hash].path : ""; }

std::optional<std::string> ShelvedBytes(uint64_t hash) {
  const Attention a = Shelved(hash);
  Arrays arrays;
  AddOperands(a, arrays);
  if (a.mask) arrays.tensors["mask"] = a.mask;
  if (a.dout) arrays.tensors["dout"] = a.dout;
  for (const auto& [name, member] : kOptionTensors)
    if (a.*member) arrays.tensors[name] = a.*member;
  int64_t bytes = 0;
  for (const auto& [name, tensor] : arrays.tensors) bytes += tensor.Count() * SizeOf(tensor.dtype);
  return bytes <= limits::kKeptRecordingBytes ? std::optional(SafetensorsBytes(arrays)) : std::nullopt;
}

std::vector<uint64_t> RecordingsOf(const Case& c) {
  std::vector<uint64_t> hashes = {c.recording};
  for (const Case& earlier : c.before) hashes.push_back(earlier.recording);
  std::erase(hashes, 0);
  return hashes;
}

}  // namespace attnfuzz
