#include "cases/recipe/fields.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/errors.h"
#include "base/limits.h"
#include "base/words.h"

namespace attnfuzz {
namespace {

// Other spellings of a word, as people and libraries write them.
std::string Respell(const Field& field, std::string_view text) {
  std::string word = Lowercase(Trim(text));
  if (const auto dtype = ParseDType(word); dtype && field.name.ends_with("dtype")) return std::string(Name(*dtype));
  if (field.words.front() == "no")
    return word == "true" || word == "1" ? "yes" : word == "false" || word == "0" ? "no" : word;
  if ((word == "false" || word == "no") && field.words.front() == "none") return "none";
  if ((word == "none" || word == "auto") && field.words.front() == "same") return "same";
  if (field.name == "layout") std::ranges::replace(word, 'n', 'h');  // Ascend calls the heads N.
  if (field.name == "mask_hidden") return ParseNumber(word) == -1e4 ? "-1e4" : word;
  std::ranges::replace(word, '-', '_');
  std::ranges::replace(word, ' ', '_');
  return word;
}

}  // namespace

bool Field::IsDefault(const Case& c) const {
  const double value = get(c);
  return std::isnan(value) || value == Default(c);
}

std::string Field::DefaultClause(std::string_view relation) const {
  return fmt::format("{}{}{}", name, relation, Text(Default({})));
}

std::string Field::Text(double value) const {
  if (std::isnan(value)) return "default";
  if (!words.empty()) return words.at(static_cast<size_t>(value));
  if (!Is(kReal)) return fmt::to_string(static_cast<int64_t>(value));
  return Is(kFloat) ? fmt::to_string(static_cast<float>(value)) : fmt::to_string(value);
}

double Field::Parse(std::string_view text) const {
  if (!words.empty()) {
    const std::string word = Respell(*this, text);
    const auto found = std::ranges::find(words, word, Lowercase);
    if (found != words.end()) return static_cast<double>(found - words.begin());
    throw InputError("{} is one of {}, not '{}'{}", name, fmt::join(words, ", "), Excerpt(text),
                     Suggestion(word, words));
  }
  if (name == "scale" && Lowercase(text) == "default") return kNan;
  const auto value = ParseNumber(text);
  if (!value || (!Is(kReal) && *value != std::floor(*value)))
    throw InputError("{} must be a {}number, not '{}'", name, Is(kReal) ? "finite " : "whole ", Excerpt(text));
  if (*value < min || *value > max)
    throw InputError("{} is {}, outside its limits of {} to {}", name, Excerpt(text), Text(min), Text(max));
  return Is(kFloat) ? static_cast<float>(*value) : *value;
}

std::vector<std::pair<const Field*, double>> OptionsInUse(const Options& options) {
  const Case c{.options = options};
  std::vector<std::pair<const Field*, double>> used;
  for (const Field& field : OptionFields())
    if (!field.IsDefault(c)) used.emplace_back(&field, field.get(c));
  return used;
}

const Field* FindField(std::string_view name) {
  const auto fields = Fields();
  const auto found =
      std::ranges::lower_bound(fields, name, {}, [](const Field& f) -> std::string_view { return f.name; });
  return found != fields.end() && found->name == name ? &*found : nullptr;
}

const Field& GetField(std::string_view name) {
  if (const Field* field = FindField(name)) return *field;
  std::vector<std::string> names = {"q_lens", "kv_lens", "steps", "before", "params", "recording", "origin"};
  for (const Field& field : Fields()) names.push_back(field.name);
  std::ranges::sort(names, {}, [](const std::string& known) { return std::pair(known.size(), known); });
  std::erase(names, name);
  throw InputError("unknown field '{}'{}", Excerpt(name), Suggestion(name, names));
}

void Steer(Case& c, const Field& field, double value) {
  const int64_t group = c.kv_heads > 0 ? std::max<int64_t>(c.q_heads / c.kv_heads, 1) : 1;
  const int64_t spare = c.storage.capacity > 0 ? c.storage.capacity - c.kv_len : 0;
  field.set(c, std::isnan(value) ? value : std::clamp(value, field.min, field.max));
  Storage& storage = c.storage;
  if (field.name == "q_heads") {
    c.kv_heads = group == 1 ? c.q_heads : c.kv_heads;
  } else if (field.name == "kv_heads") {
    if (c.kv_heads == 0 || c.q_heads == 0 || c.q_heads % c.kv_heads != 0) c.q_heads = c.kv_heads * group;
  } else if (field.name == "q_len") {
    if (storage.form == Form::kDecode && c.q_len != 1) storage.form = Form::kDense;
  } else if (field.name == "kv_len" || field.name == "start_pos") {
    if (storage.form == Form::kCache) c.q_len = std::min(c.q_len, c.kv_len);
    storage.capacity = spare != 0 ? std::max<int64_t>(c.kv_len + spare, 1) : 0;
  } else if (field.name == "capacity" && storage.invalid == Invalid::kNone) {
    c.kv_len = std::min(c.kv_len, storage.capacity);
    c.q_len = std::min(c.q_len, std::max<int64_t>(c.kv_len, 1));
  } else if ((field.name == "v_in_k" || field.name == "head_dim") && storage.v_in_k) {
    c.v_dim = std::min(c.VDim(), c.head_dim);
    storage.shared_buffer = SharedBuffer::kNone;
    if (storage.invalid == Invalid::kKvMismatch) storage.invalid = Invalid::kNone;
  } else if (field.name == "backward" && c.backward) {
    if (!HasBackward(storage.form)) storage.form = storage.form == Form::kPaged ? Form::kPacked : Form::kPadded;
    c.kv_dtype = Encoded::kNo;
    storage.v_in_k = false;
    storage.invalid = Invalid::kNone;
  } else if (field.name == "dout_expand" && storage.dout_expand) {
    c.dout = Dout::kOnes;
    if (!IsPacked(storage.form)) c.q_lens.clear();
  } else if (field.name == "shared_buffer" && storage.shared_buffer != SharedBuffer::kNone) {
    storage.k = storage.v = {};
    if (storage.shared_buffer != SharedBuffer::kKv) storage.q = {};
    if (storage.form != Form::kPaged) storage.kv_shared = Shared::kNone;
    if (storage.shared_buffer == SharedBuffer::kSame) {
      std::tie(c.kv_heads, c.kv_len, c.kv_lens) = std::tie(c.q_heads, c.q_len, c.q_lens);
      c.v_dim = -1;
      storage.spare_keys = 0;
    }
  } else if (field.name == "invalid" && storage.invalid != Invalid::kNone) {
    GetField("empty").set(c, 0);
    if (storage.invalid == Invalid::kPastCapacity) {
      if (storage.form != Form::kDecode) storage.form = Form::kCache;
      c.kv_len = std::max({c.kv_len, c.q_len, int64_t{2}});
      storage.capacity = c.kv_len - 1;
    } else {
      storage.form = Form::kDense;
      if (storage.invalid == Invalid::kHeads) {
        c.kv_heads = std::max<int64_t>(c.kv_heads, 2);
        c.q_heads = c.kv_heads + 1;
      }
    }
  }
}

}  // namespace attnfuzz
