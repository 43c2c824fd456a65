#include "cases/recipe/case_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/errors.h"
#include "base/limits.h"
#include "base/words.h"
#include "cases/recipe/fields.h"
#include "cases/recipe/footprint.h"

namespace attnfuzz {
namespace {

json ParseCaseJson(std::string_view text) {
  if (!text.starts_with('{') && !text.starts_with('[')) {
    throw InputError(
        R"(a case is a JSON object, such as {{"dtype":"f16","q_len":8,"kv_len":65,"head_dim":64}}, not {:?})",
        text.substr(0, 20));
  }
  CheckBytes("the case", text.size(), limits::kCaseBytes);
  return ParseJson(text);
}

std::vector<int64_t> ReadLengths(const std::string& name, const json& value) {
  if (!value.is_array()) throw InputError("{} must be a list of lengths, not {}", name, Excerpt(value.dump()));
  if (const size_t limit = name == "steps" ? limits::kSteps : limits::kLengths; value.size() > limit)
    throw InputError("{} has {} entries, past the limit of {}", name, value.size(), limit);
  Field length = GetField("kv_len");
  length.name = "an entry of " + name;
  std::vector<int64_t> lengths;
  for (const json& entry : value) lengths.push_back(static_cast<int64_t>(length.Parse(ScalarText(entry))));
  return lengths;
}

uint64_t ReadRecordingHash(const json& value) {
  const std::string text = value.is_string() ? value.get<std::string>() : "";
  uint64_t hash = 0;
  const char* end = text.data() + text.size();
  if (text.size() == 16 && std::from_chars(text.data(), end, hash, 16).ptr == end && hash != 0) return hash;
  throw InputError("recording is 16 hex digits in quotes, as `attnfuzz cases FILE` prints them, not {}",
                   Excerpt(value.dump()));
}

Origin ReadOrigin(const json& value) {
  if (!value.is_array() || value.size() != 5) throw InputError("origin is a list: [batch, head, query, key, channel]");
  const std::vector<int64_t> at = ReadLengths("origin", value);
  return {at[0], at[1], at[2], at[3], at[4]};
}

Params ReadParams(const json& value) {
  if (!value.is_object()) throw InputError(R"(params must be an object, such as {"num_splits":4})");
  Params params;
  for (const auto& [name, entry] : value.items()) {
    if (entry.is_structured() || name.find('\0') != std::string::npos)
      throw InputError("the param '{}' must be a number, a boolean, null or a string", name);
    params[name] = entry.dump();
  }
  return params;
}

void CheckLengths(const char* name, const std::vector<int64_t>& lengths, int64_t batch, int64_t longest) {
  if (lengths.empty()) return;
  if (std::ssize(lengths) != batch)
    throw InputError("{}s has {} entries, but batch is {}", name, lengths.size(), batch);
  if (std::ranges::max(lengths) != longest)
    throw InputError("{0} is {1}, but the longest of {0}s is {2}", name, longest, std::ranges::max(lengths));
}

// The contradictions that deserve a sentence of their own.
void CheckSizes(const Case& c) {
  const Form form = c.storage.form;
  if (c.storage.invalid != Invalid::kHeads && (c.kv_heads == 0 ? c.q_heads != 0 : c.q_heads % c.kv_heads != 0)) {
    throw InputError("q_heads={} cannot be split evenly over kv_heads={}; set kv_heads to a divisor, such as {}",
                     c.q_heads, c.kv_heads, std::gcd(c.q_heads, c.kv_heads));
  }
  CheckBlocks(c);
  CheckLengths("q_len", c.q_lens, c.batch, c.q_len);
  CheckLengths("kv_len", c.kv_lens, c.batch, c.kv_len);
  if (form == Form::kDense && (!c.q_lens.empty() || !c.kv_lens.empty()))
    throw InputError("q_lens and kv_lens need a form with lengths, such as padded, packed or paged");
  if (form == Form::kDecode && c.q_len != 1) throw InputError("form decode has a q_len of 1");
  if ((form == Form::kDecode || form == Form::kCache) && !c.q_lens.empty())
    throw InputError("the forms decode and cache take no q_lens");
  if (form == Form::kCache && (c.kv_lens.empty() ? c.kv_len : std::ranges::min(c.kv_lens)) < c.q_len)
    throw InputError("in form cache, kv_len counts the appended tokens too, so it cannot be below q_len");
}

// Normalizes a case, but never away from what its text asked for.
Case Settle(const Case& given) {
  CheckSizes(given);
  CheckLimits(given);
  Case c = given;
  Normalize(c);
  for (const Field& field : Fields()) {
    if (field.Is(Field::kDerived) || field.IsDefault(given) || field.get(c) == field.get(given)) continue;
    if (field.name == "mask_dtype" && field.AppliesTo(c)) continue;  // It only spelled out Q's type.
    throw InputError("{} {} needs {}", field.name, field.Text(field.get(given)),
                     field.when.text.empty() ? "other sizes" : field.when.text);
  }
  if (c.origin != given.origin) throw InputError("origin needs a recording");
  if (c.steps != given.steps) {
    throw InputError(
        "steps needs a valid case of form cache without kv_lens, and positive counts that fit before start_pos");
  }
  return c;
}

Case FromJson(const json& object, bool is_earlier) {
  if (!object.is_object()) throw InputError("a case is a JSON object, but this is of type {}", object.type_name());
  Case c;
  std::vector<std::string> given;
  std::optional<double> start_pos;
  for (const auto& [key, value] : object.items()) {
    std::string name = Lowercase(Trim(key));
    std::ranges::replace(name, '-', '_');
    if (std::ranges::count(given, name) > 0) throw InputError("the field '{}' is given twice", name);
    if (name == "q_lens" || name == "kv_lens" || name == "steps") {
      (name == "q_lens" ? c.q_lens : name == "kv_lens" ? c.kv_lens : c.steps) = ReadLengths(name, value);
    } else if (name == "params") {
      c.params = ReadParams(value);
    } else if (name == "recording") {
      c.recording = ReadRecordingHash(value);
    } else if (name == "origin") {
      c.origin = ReadOrigin(value);
    } else if (name == "before") {
      if (is_earlier || !value.is_array()) throw InputError("before is a list of cases that have no before");
      if (value.size() > limits::kEarlierCalls)
        throw InputError("before has {} cases, past the limit of {}", value.size(), limits::kEarlierCalls);
      for (const json& earlier : value) c.before.push_back(FromJson(earlier, true));
    } else if (const Field& field = GetField(name); value.is_null()) {
      continue;
    } else if (name == "start_pos") {
      start_pos = field.Parse(ScalarText(value));
    } else if (field.Is(Field::kDerived)) {
      throw InputError("{} follows from other fields: it belongs in --only, not in a case", name);
    } else {
      field.set(c, field.Parse(ScalarText(value)));
    }
    given.push_back(std::move(name));
  }

  const auto absent = [&](std::string_view name) { return std::ranges::find(given, name) == given.end(); };
  if (absent("kv_heads")) c.kv_heads = c.q_heads;
  if (absent("batch")) c.batch = std::max({std::ssize(c.q_lens), std::ssize(c.kv_lens), ptrdiff_t{1}});
  if (absent("q_len") && !c.q_lens.empty()) c.q_len = std::ranges::max(c.q_lens);
  if (absent("kv_len") && !c.kv_lens.empty()) c.kv_len = std::ranges::max(c.kv_lens);
  if (start_pos) {
    const int64_t total = c.q_len + static_cast<int64_t>(*start_pos);
    if (c.storage.form != Form::kCache || (!absent("kv_len") && c.kv_len != total))
      throw InputError("start_pos needs form cache, where kv_len is start_pos + q_len");
    c.kv_len = total;
  }
  return Settle(c);
}

std::string Member(const Field& field, const Case& c) {
  const char* quote = field.words.empty() ? "" : "\"";
  return fmt::format("\"{}\":{}{}{}", field.name, quote, field.Text(field.get(c)), quote);
}

// Calls `visit` with the text of each case. Lists are taken apart here, so that no file is ever parsed whole.
template <typename Visit>
void ForEachCaseText(std::string_view text, std::string_view source, Visit visit) {
  size_t at = 0, list = std::string_view::npos;
  try {
    while ((at = text.find_first_not_of(" \t\r\n,", at)) != std::string_view::npos) {
      const std::string_view rest = text.substr(at);
      const bool in_list = list != std::string_view::npos;
      if (rest.starts_with('#') || rest.starts_with("//")) {
        at = text.find_first_of("\r\n", at);
      } else if (rest.starts_with(in_list ? ']' : '[')) {
        list = in_list ? std::string_view::npos : at;
        ++at;
      } else {
        const std::string_view value = rest.substr(0, JsonEnd(rest));
        visit(value);
        at += value.size();
      }
    }
    if (at = list; at != std::string_view::npos) throw InputError("the list is never closed; is the file cut short?");
  } catch (const InputError& error) {
    throw InputError("{}, line {}: {}", source, std::ranges::count(text.substr(0, at), '\n') + 1, error.what());
  }
}

}  // namespace

void CheckBlocks(const Case& c) {
  for (const auto& [name, size] : {std::pair{"head_dim", c.head_dim}, {"v_dim", c.VDim()}}) {
    if (size % BlockOf(c.kv_dtype) == 0) continue;
    throw InputError("{} {} does not fill the blocks of kv_dtype {}, which hold {} channels", name, size,
                     EncodingOf(c.kv_dtype).name, BlockOf(c.kv_dtype));
  }
}

Case ParseCase(std::string_view text) { return FromJson(ParseCaseJson(Trim(text)), false); }

std::vector<Case> ParseCases(std::string_view text, std::string_view source) {
  const auto objects = static_cast<size_t>(std::ranges::count(text, '{'));
  if (objects > limits::kObjects)
    throw InputError("{} has {} JSON objects, past the limit of {}", source, objects, limits::kObjects);
  CheckMemory(source, static_cast<double>(objects * sizeof(Case)));
  std::vector<Case> cases;
  cases.reserve(objects);
  ForEachCaseText(text, source, [&](std::string_view value) { cases.push_back(ParseCase(value)); });
  return cases;
}

std::vector<std::string> CaseMembers(const Case& c) {
  std::vector<std::string> members;
  members.reserve(16);
  for (const Field& field : Fields()) {
    if (!field.Is(Field::kDerived) && !field.IsDefault(c)) members.push_back(Member(field, c));
  }
  const size_t scalars = members.size();
  for (const auto& [name, list] : {std::pair{"q_lens", &c.q_lens}, {"kv_lens", &c.kv_lens}, {"steps", &c.steps}}) {
    if (!list->empty()) members.push_back(fmt::format("\"{}\":[{}]", name, fmt::join(*list, ",")));
  }
  if (c.recording != 0) members.push_back(fmt::format(R"("recording":"{}")", IdText(c.recording)));
  if (const Origin& at = c.origin; at != Origin{})
    members.push_back(fmt::format(R"("origin":[{},{},{},{},{}])", at.batch, at.head, at.query, at.key, at.channel));
  std::vector<std::string> earlier, params;
  for (const Case& call : c.before) earlier.push_back(CaseLine(call));
  for (const auto& [name, value] : c.params) params.push_back(json(name).dump() + ":" + value);
  if (!earlier.empty()) members.push_back(fmt::format("\"before\":[{}]", fmt::join(earlier, ",")));
  if (!params.empty()) members.push_back(fmt::format("\"params\":{{{}}}", fmt::join(params, ",")));
  if (members.size() > scalars) std::ranges::sort(members);
  return members;
}

std::string CaseLine(const Case& c) { return fmt::format("{{{}}}", fmt::join(CaseMembers(c), ",")); }

json CaseJson(const Case& c) {
  json object = json::parse(CaseLine(c));
  for (const Field& field : Fields()) {
    if (!field.Is(Field::kPlain) || object.contains(field.name)) continue;
    object[field.name] = std::isnan(field.get(c)) ? json() : json::parse("{" + Member(field, c) + "}").front();
  }
  return object;
}

uint64_t CaseId(const Case& c) {
  const std::string line = CaseLine(c);
  return HashBytes(line.data(), line.size());
}

std::string IdText(uint64_t id) { return fmt::format("{:016x}", id); }

std::string Describe(const Case& c) {
  std::string text(Name(c.dtype));
  if (c.batch != 1) text += fmt::format(", batch {}", c.batch);
  text += fmt::format(", {} head{}", c.q_heads, c.q_heads == 1 ? "" : "s");
  if (c.kv_heads != c.q_heads) text += fmt::format(" over {}", c.kv_heads);
  text += fmt::format(", q_len {}, kv_len {}, head_dim {}", c.q_len, c.kv_len, c.head_dim);
  Case rest = c;
  rest.dtype = DType::kF32;
  rest.batch = rest.q_heads = rest.kv_heads = rest.q_len = rest.head_dim = 1;
  rest.seed = 0;
  rest.before.clear();
  for (std::string member : CaseMembers(rest)) {
    if (member.starts_with("\"kv_len\"")) continue;
    member[member.find(':')] = ' ';
    std::erase(member, '"');
    text += ", " + (member.size() > 60 ? member.substr(0, 57) + "..." : member);
  }
  if (c.v_dim == 1) text += ", v_dim 1";  // It equals the head_dim of `rest`, which hides it.
  if (!c.before.empty())
    text += fmt::format(", after {} earlier call{}", c.before.size(), c.before.size() == 1 ? "" : "s");
  return text;
}

}  // namespace attnfuzz
