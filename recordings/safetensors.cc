#include "recordings/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "base/limits.h"
#include "base/words.h"
#include "recordings/disk.h"

namespace attnfuzz {
namespace {

constexpr size_t kLengthBytes = 8;

struct TypeName {
  std::string_view name;
  ArrayFormat::Kind kind;
  int64_t size;
};

// They begin in the order of DType.
constexpr TypeName kTypes[] = {
    {"F32", ArrayFormat::kFloat, 4},    {"F16", ArrayFormat::kFloat, 2},    {"BF16", ArrayFormat::kBrainFloat, 2},
    {"F64", ArrayFormat::kFloat, 8},    {"BOOL", ArrayFormat::kBool, 1},    {"I32", ArrayFormat::kSigned, 4},
    {"I64", ArrayFormat::kSigned, 8},   {"U16", ArrayFormat::kUnsigned, 2}, {"I8", ArrayFormat::kSigned, 1},
    {"U8", ArrayFormat::kUnsigned, 1},  {"F8_E4M3", ArrayFormat::kE4M3, 1}, {"F8_E5M2", ArrayFormat::kFloat, 1},
    {"F8_E8M0", ArrayFormat::kE8M0, 1}, {"I16", ArrayFormat::kSigned, 2},   {"U32", ArrayFormat::kUnsigned, 4},
    {"U64", ArrayFormat::kUnsigned, 8}};

const TypeName* FindType(const std::string& name) {
  if (const auto dtype = ParseDType(name)) return &kTypes[static_cast<int>(*dtype)];
  const auto* found =
      std::ranges::find(kTypes, Lowercase(name), [](const TypeName& type) { return Lowercase(type.name); });
  return found == std::end(kTypes) ? nullptr : found;
}

std::vector<int64_t> Sizes(const json& entry, const char* key) {
  const auto is_size = [](const json& value) { return value.is_number_integer() && value.get<int64_t>() >= 0; };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_size))
    throw InputError("its {} must be a list of sizes", key);
  return list->get<std::vector<int64_t>>();
}

// `unclaimed` counts down the data, so that overlapping tensors cannot multiply the memory that a file takes.
void AddTensor(Arrays& arrays, const std::string& name, const json& entry, std::string_view data, int64_t& unclaimed) {
  const std::vector<int64_t> shape = Sizes(entry, "shape"), offsets = Sizes(entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) throw InputError("its data_offsets must be a start and an end");
  if (offsets[1] > std::ssize(data)) {
    throw InputError("it ends at byte {} of the data, but there are only {}; is the file cut short?", offsets[1],
                     data.size());
  }
  unclaimed -= offsets[1] - offsets[0];
  if (unclaimed < 0) throw InputError("its data overlaps that of another tensor");
  const std::string dtype = ScalarText(entry.value("dtype", json()));
  if (const TypeName* type = FindType(dtype)) {
    arrays.Add(name, {type->kind, type->size, shape}, data.substr(offsets[0], offsets[1] - offsets[0]));
  } else {
    arrays.unreadable[PlainName(name)] = fmt::format("has the type {}, which attnfuzz does not read", dtype);
  }
}

// Also lists the tensors, in the order in which their bytes must follow.
std::string Header(const Arrays& arrays, std::vector<Tensor>& tensors) {
  json header = {{"__metadata__", arrays.metadata}};
  int64_t end = 0;
  for (const int64_t size : {8, 4, 2, 1}) {  // Widest first keeps every tensor aligned.
    for (const auto& [name, tensor] : arrays.tensors) {
      if (SizeOf(tensor.dtype) != size) continue;
      const int64_t begin = std::exchange(end, end + tensor.Count() * size);
      header[name] = {{"dtype", kTypes[static_cast<int>(tensor.dtype)].name},
                      {"shape", tensor.Shape()},
                      {"data_offsets", {begin, end}}};
      tensors.push_back(tensor);
    }
  }
  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace

Arrays ParseSafetensors(std::string_view bytes, bool borrows) {
  if (bytes.size() <= kLengthBytes || bytes[kLengthBytes] != '{')
    throw InputError(bytes.empty() ? "the file is empty" : "this is neither a safetensors file nor an .npz");
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  bytes.remove_prefix(kLengthBytes);
  CheckBytes("the header", length, limits::kHeaderBytes);
  if (length > bytes.size())
    throw InputError("the header needs {} bytes, but only {} follow; is the file cut short?", length, bytes.size());
  const json header = ParseJson(bytes.substr(0, length));
  const std::string_view data = bytes.substr(length);
  int64_t unclaimed = std::ssize(data);
  Arrays arrays{.borrows = borrows};
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    if (entry.key() != "__metadata__") {
      Within(fmt::format("tensor '{}'", entry.key()), [&] { AddTensor(arrays, entry.key(), *entry, data, unclaimed); });
    } else if (!entry->is_null()) {
      arrays.AddMetadata(*entry);
    }
  }
  return arrays;
}

void WriteSafetensors(const fs::path& path, const Arrays& arrays) {
  std::vector<Tensor> tensors;
  const std::string header = Header(arrays, tensors);
  WriteNewFile(path, header, tensors);
}

std::string SafetensorsBytes(const Arrays& arrays) {
  std::vector<Tensor> tensors;
  std::string bytes = Header(arrays, tensors);
  for (const Tensor& tensor : tensors)
    bytes.append(reinterpret_cast<const char*>(tensor.As(tensor.dtype).data), tensor.Count() * SizeOf(tensor.dtype));
  return bytes;
}

}  // namespace attnfuzz
