#include <fmt/format.h>
#include <fmt/ranges.h>

#include <boost/locale/encoding_utf.hpp>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "base/limits.h"
#include "base/paths.h"
#include "base/words.h"
#include "recordings/disk.h"
#include "recordings/numpy.h"

namespace attnfuzz {
namespace {

constexpr std::string_view kMetadataFile = "metadata.json";
constexpr size_t kHeaderAlignment = 64;

// Takes the header, a Python dict, off the front of a file.
std::string_view TakeHeader(std::string_view& bytes) {
  const size_t start = kNpyMagic.size() + 2;
  if (!bytes.starts_with(kNpyMagic) || bytes.size() < start + 4) throw InputError("this is not an .npy file");
  const int version = bytes[kNpyMagic.size()];
  if (version < 1 || version > 3) throw InputError("version {} of the .npy format is unknown", version);
  const size_t length_bytes = version == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, bytes.data() + start, length_bytes);
  bytes.remove_prefix(start + length_bytes);
  CheckBytes("the header", length, limits::kHeaderBytes);
  if (length > bytes.size())
    throw InputError("the header needs {} bytes, but only {} follow; is the file cut short?", length, bytes.size());
  const std::string_view header = bytes.substr(0, length);
  bytes.remove_prefix(length);
  return header;
}

// The rest of the header, from the value of `key` on.
std::string_view ValueOf(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.rfind(key));
  if (colon == std::string_view::npos) throw InputError("the header has no {}", key);
  return Trim(header.substr(colon + 1));
}

int64_t ParseSize(std::string_view text) {
  const double size = ParseNumber(text).value_or(-1);
  if (size < 0 || size > 0x1p53 || size != std::floor(size))
    throw InputError("'{}' in the header is no size", Excerpt(text));
  return static_cast<int64_t>(size);
}

std::vector<int64_t> ParseShape(std::string_view text) {
  const size_t end = text.find(')');
  if (!text.starts_with('(') || end == std::string_view::npos) throw InputError("the header's shape is no tuple");
  std::vector<int64_t> shape;
  for (const std::string& size : Split(text.substr(1, end - 1), ",")) shape.push_back(ParseSize(size));
  return shape;
}

// Strings of `length` letters, each of one byte or of four, padded with zeros. They come back joined by commas.
std::string DecodeStrings(std::string_view data, size_t length, size_t letter_size, bool big_endian) {
  std::string text;
  for (size_t n = 0; n < data.size() / letter_size; ++n) {
    if (n > 0 && n % length == 0) text += ',';
    uint32_t point = 0;
    std::memcpy(&point, data.data() + n * letter_size, letter_size);
    if (point == 0) continue;
    const std::u32string letter(1, big_endian ? __builtin_bswap32(point) : point);
    text += letter_size == 1 ? std::string(1, static_cast<char>(point)) : boost::locale::conv::utf_to_utf<char>(letter);
  }
  return text;
}

void AddStrings(Arrays& arrays, std::string_view name, const ArrayFormat& format, int64_t letter_size, size_t size,
                const std::function<std::string_view()>& data) {
  const int64_t expected = ByteCount(format.shape, format.size * letter_size);
  if (size != static_cast<size_t>(expected))
    throw InputError("it has {} bytes of text, but its header says {}", size, expected);
  if (size > limits::kHeaderBytes) {
    arrays.unreadable[PlainName(name)] =
        fmt::format("is past the limit of {} for text", BytesText(limits::kHeaderBytes));
  } else if (const std::string text = DecodeStrings(data(), format.size, letter_size, format.big_endian);
             PlainName(name) == "metadata") {
    arrays.AddMetadataText(text);
  } else {
    arrays.AddText(name, text);
  }
}

std::string NpyHeader(const Tensor& tensor) {
  constexpr std::string_view kCodes[] = {"<f4", "<f2", "<u2", "<f8", "|b1", "<i4", "<i8",
                                         "<u2", "|i1", "|u1", "|u1", "|u1", "|u1"};
  std::string dict = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({},), }}",
                                 kCodes[static_cast<int>(tensor.dtype)], fmt::join(tensor.Shape(), ", "));
  dict.append(-(kNpyMagic.size() + 4 + dict.size() + 1) % kHeaderAlignment, ' ') += '\n';
  const char version_and_length[] = {1, 0, static_cast<char>(dict.size()), static_cast<char>(dict.size() >> 8)};
  return std::string(kNpyMagic).append(version_and_length, 4) + dict;
}

void AddNpy(const LazyFile& file, std::string_view name, Arrays& arrays) {
  static const std::map<char, ArrayFormat::Kind> kKinds = {{'f', ArrayFormat::kFloat},
                                                           {'V', ArrayFormat::kBrainFloat},
                                                           {'i', ArrayFormat::kSigned},
                                                           {'u', ArrayFormat::kUnsigned},
                                                           {'b', ArrayFormat::kBool}};
  std::string_view rest = file.start;
  const std::string_view header = TakeHeader(rest), quoted = ValueOf(header, "descr");
  const size_t offset = file.start.size() - rest.size();
  const auto data = [&] { return file.whole().substr(offset); };
  if (quoted.empty()) throw InputError("the header has no descr");
  const std::string_view type = quoted.substr(1, quoted.find(quoted[0], 1) - 1);  // Such as <f4.
  const char code = quoted[0] != '[' && type.size() >= 2 ? type[1] : '?';
  if (code != 'U' && code != 'S' && !kKinds.contains(code)) {
    arrays.unreadable[PlainName(name)] =
        code == 'O' ? "holds a Python object, such as None or a dict; save a number or a string, or leave it out"
                    : "is of a NumPy type that attnfuzz does not read";
    return;
  }
  ArrayFormat format{.size = ParseSize(type.substr(2)),
                     .shape = ParseShape(ValueOf(header, "shape")),
                     .big_endian = type[0] == '>',
                     .column_major = ValueOf(header, "fortran_order").starts_with("True")};
  if (!kKinds.contains(code)) return AddStrings(arrays, name, format, code == 'U' ? 4 : 1, file.size - offset, data);
  format.kind = kKinds.at(code);
  format.CheckSize(file.size - offset);
  arrays.Add(name, format, data());
}

LazyFile AtHand(std::string_view bytes) {
  return {bytes, bytes.size(), [bytes] { return bytes; }};
}

}  // namespace

void ParseNpy(std::string_view bytes, std::string_view name, Arrays& arrays) { AddNpy(AtHand(bytes), name, arrays); }

bool IsNumpyMember(const fs::path& file) {
  const std::string name = Lowercase(file.filename().string());
  return !name.starts_with('.') && (name.ends_with(".npy") || name == kMetadataFile);
}

void ParseNumpyMember(const fs::path& path, const LazyFile& file, Arrays& arrays) {
  if (Lowercase(path.filename().string()) != kMetadataFile) return AddNpy(file, path.stem().string(), arrays);
  CheckBytes("the metadata", file.size, limits::kHeaderBytes);
  arrays.AddMetadataText(DecodeText(file.whole(), "the file"));
}

Arrays ReadNpyFolder(const fs::path& folder) {
  std::vector<fs::path> paths = ListFolder(folder);
  std::erase_if(paths, std::not_fn(IsNumpyMember));
  if (paths.size() > limits::kMembers)
    throw InputError("{} is past the limit of {} arrays", folder.string(), limits::kMembers);
  Arrays arrays;
  for (const fs::path& path : paths) {
    const MappedFile file(path);
    Within(path.string(), [&] { ParseNumpyMember(path, AtHand(file.bytes()), arrays); });
  }
  return arrays;
}

void WriteNpyFolder(const fs::path& folder, const Arrays& arrays) {
  for (const auto& [name, tensor] : arrays.tensors) WriteNewFile(folder / (name + ".npy"), NpyHeader(tensor), {tensor});
  WriteNewFile(folder / kMetadataFile, json(arrays.metadata).dump(2) + "\n");
}

}  // namespace attnfuzz
