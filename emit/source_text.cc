#include "emit/source_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <zlib.h>

#include <algorithm>
#include <boost/archive/iterators/base64_from_binary.hpp>
#include <boost/archive/iterators/transform_width.hpp>
#include <cmath>
#include <cstring>

#include "base/errors.h"
#include "base/words.h"
#include "cases/encodings/append.h"

namespace attnfuzz {
namespace {

constexpr size_t kColumns = 120, kInlineColumns = 48, kStep = 4;
constexpr int64_t kMaxLiteralCharacters = 2400;

bool IsPrintable(char letter) { return letter >= ' ' && letter <= '~'; }

std::string Deflated(const Tensor& values) {
  const uLong size = values.Count() * SizeOf(values.dtype);
  uLongf length = compressBound(size);
  std::string bytes(length, '\0');
  if (compress(reinterpret_cast<Bytef*>(bytes.data()), &length, reinterpret_cast<const Bytef*>(values.data), size) !=
      Z_OK) {
    throw InternalError("zlib cannot compress a tensor");
  }
  bytes.resize(length);
  return bytes;
}

std::string Base64(std::string_view bytes) {
  using namespace boost::archive::iterators;
  using Digits = base64_from_binary<transform_width<const char*, 6, 8>>;
  return std::string(Digits(bytes.data()), Digits(bytes.data() + bytes.size())).append((3 - bytes.size() % 3) % 3, '=');
}

template <typename T>
Tensor Matrix(DType dtype, const std::vector<T>& values, int64_t width) {
  width = std::max<int64_t>(width, 1);
  Tensor matrix = Tensor::Zeros(dtype, {std::ssize(values) / width, width});
  if (!values.empty()) std::memcpy(matrix.data, values.data(), values.size() * sizeof(T));
  return matrix;
}

// The numbers with which a program checks an append to a quantized cache.
void AddAppendRule(const Attention& a, std::map<std::string, std::string>& values) {
  const Encoding& encoding = a.k_scales.encoding();
  const AppendRule rule({a.k_scales.encoded, a.k_scales.per}, a.dtype());
  const auto text = [](double number) { return fmt::format("{:#}", std::min(number, 1e300)); };
  values.insert({{"LARGEST", text(encoding.largest)},
                 {"LOWEST", text(encoding.Nearest(-0x1p20))},
                 {"REACH", text(encoding.reach)},
                 {"FRACTION_BITS", std::to_string(encoding.fraction_bits)},
                 {"LEAST_STEP", text(encoding.least_step)},
                 {"BLOCK", std::to_string(encoding.block)},
                 {"BLOCK_BYTES", std::to_string(encoding.block_bytes)},
                 {"UNIT", text(rule.unit)},
                 {"TINY", text(rule.tiny)},
                 {"SCALE_UNIT", text(rule.scale_unit)},
                 {"SCALE_TINY", text(rule.scale_tiny)},
                 {"LARGEST_SCALE", text(rule.largest_scale)},
                 {"SCALE_FLOOR", text(rule.scale_floor)},
                 {"HEADROOM", text(AppendRule::kMostHeadroom)}});
}

}  // namespace

std::string CommentText(std::string_view text) {
  std::string line;
  for (const char letter : Trim(text)) {
    line += IsPrintable(letter) ? std::string(1, letter) : fmt::format("\\x{:02x}", static_cast<uint8_t>(letter));
  }
  return line.ends_with('\\') || line.ends_with("?/") ? line + " ." : line;
}

std::string Quoted(std::string_view text) {
  std::string literal = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\' || letter == '?') literal += '\\';
    literal += IsPrintable(letter) ? std::string(1, letter) : fmt::format("\\{:03o}", static_cast<uint8_t>(letter));
  }
  return literal + '"';
}

std::string Wrapped(const std::vector<std::string>& words, size_t indent) {
  std::string text;
  size_t column = 0;
  for (const std::string& word : words) {
    if (column > 0 && column + 1 + word.size() > kColumns) {
      text += '\n';
      column = 0;
    }
    const size_t spaces = column == 0 ? indent : 1;
    text.append(spaces, ' ').append(word);
    column += spaces + word.size();
  }
  return text + '\n';
}

std::string ProgramWriter::FillTemplate(std::string_view text, std::map<std::string, std::string> values) const {
  values["HEADING"] =
      fmt::format("{}{}", syntax_.comment, fmt::join(script_.heading, std::string("\n") + syntax_.comment));
  values["BYTES"] = std::to_string(script_.bytes);
  values["SHARED_NUMBERS"] = std::to_string(script_.shared_numbers);
  values["REPEATS"] = std::to_string(script_.repeats);
  if (Has("own-append")) AddAppendRule(script_.calls.back().call.attention, values);
  values["SECONDS"] = std::to_string(script_.seconds);
  std::string filled;
  std::vector<bool> applies = {true};
  while (!text.empty()) {
    std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    text.remove_prefix(line.size());
    if (line.starts_with("@if ")) {
      const bool negated = line[4] == '!';
      applies.push_back(applies.back() && Has(Trim(line.substr(negated ? 5 : 4))) != negated);
    } else if (line.starts_with("@end")) {
      applies.pop_back();
    } else if (applies.back()) {
      for (size_t begin = 0; (begin = line.find('@')) != std::string_view::npos;) {
        const size_t end = line.find('@', begin + 1);
        filled.append(line.substr(0, begin)).append(values.at(std::string(line.substr(begin + 1, end - begin - 1))));
        line.remove_prefix(end + 1);
      }
      filled += line;
    }
  }
  return filled;
}

std::string ProgramWriter::Number(DType dtype, double value) const {
  if (std::isnan(value)) return syntax_.nan;
  if (std::isinf(value)) return fmt::format("{}{}", value < 0 ? "-" : "", syntax_.infinity);
  if (value == 0 && std::signbit(value)) return "-0.0";
  std::string text = fmt::format("{}", value);
  // Libraries round a literal to a 16-bit type either at once or by way of f32, so it has to survive both.
  for (int digits = 3; dtype < DType::kF64 && text.size() > 7 && digits <= 9; ++digits) {
    const double shorter = ParseNumber(fmt::format("{:.{}g}", value, digits)).value();
    if (RoundTo(dtype, shorter) != value || RoundTo(dtype, RoundTo(DType::kF32, shorter)) != value) continue;
    return fmt::format("{}", shorter);
  }
  return text;
}

std::optional<std::string> ProgramWriter::Literal(const Tensor& values, size_t indent) const {
  if (3 * values.Count() > kMaxLiteralCharacters) return std::nullopt;
  std::vector<std::string> numbers;
  for (int64_t n = 0; n < values.Count(); ++n) {
    numbers.push_back(Number(values.dtype, Load(values.dtype, values.data + n * SizeOf(values.dtype))));
  }
  const std::string flat = Join(numbers, ", ");
  if (flat.size() <= kInlineColumns) return syntax_.open + flat + syntax_.close;
  if (std::ssize(flat) > kMaxLiteralCharacters) return std::nullopt;

  // A line breaks inside a row only if the row is too long for one.
  std::vector<std::string> words;
  const int64_t width = values.shape[values.rank - 1];
  for (auto row = numbers.begin(); row != numbers.end(); row += width) {
    const std::string whole = fmt::format("{},", fmt::join(row, row + width, ", "));
    if (indent + kStep + whole.size() <= kColumns) {
      words.push_back(whole);
    } else {
      std::transform(row, row + width, std::back_inserter(words),
                     [](const std::string& number) { return number + ','; });
    }
  }
  return fmt::format("{}\n{}{:{}}{}", syntax_.open, Wrapped(words, indent + kStep), "", indent, syntax_.close);
}

std::string ProgramWriter::List(const Tensor& values, size_t indent) {
  if (const auto literal = Literal(values, indent)) return *literal;
  features_.insert("packed");
  const bool is_rare = values.dtype == DType::kBF16 || values.dtype >= DType::kE4M3;  // Python's struct lacks these.
  const Tensor stored = is_rare ? values.As(DType::kF32) : values;
  const std::string digits = Base64(Deflated(stored));
  const size_t width = kColumns - indent - kStep - 2;
  std::string text = syntax_.unpack(stored.dtype, stored.Count());
  for (size_t at = 0; at < digits.size(); at += width) {
    text += fmt::format("\n{:{}}\"{}\"", "", indent + kStep, digits.substr(at, width));
  }
  return text + fmt::format("\n{:{}})", "", indent);
}

std::string ProgramWriter::List(const std::vector<int64_t>& values, size_t indent) {
  return List(Matrix(DType::kI64, values, 1), indent);
}

std::string ProgramWriter::List(const std::vector<double>& values, int64_t width, size_t indent) {
  return List(Matrix(DType::kF64, values, width), indent);
}

std::string ProgramWriter::AppendCheck(const ScriptCall& call, const char* expect, const char* check, size_t indent) {
  return call.appended.empty() ? check : fmt::format("{}({}, {})", expect, check, List(call.appended, 1, indent));
}

std::string CacheNames(const ScriptCall& call) {
  const Scales& scales = call.call.attention.k_scales;
  const bool has_scales = scales.IsPerToken() && !scales.encoding().holds_scale;
  return std::string(R"(, "k_cache", "v_cache")") + (has_scales ? R"(, "k_descale", "v_descale")" : "");
}

std::string OutputNames(const ScriptCall& call) {
  std::vector<std::string> names;
  for (const Output& output : kOutputs)
    if (call.call.attention.Has(output)) names.push_back(Quoted(output.name));
  return Join(names, ", ");
}

bool CountsFromZero(const std::vector<int64_t>& rows) {
  const bool rises = std::ranges::adjacent_find(rows, std::greater_equal()) == rows.end();
  return rows.empty() || (rises && rows.back() == std::ssize(rows) - 1);
}

}  // namespace attnfuzz
