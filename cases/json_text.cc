#include "cases/json_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cases/errors.h"
#include "cases/words.h"

namespace attnfuzz {
namespace {

using nlohmann::json;

constexpr int kMaxDepth = 16;
constexpr size_t kMaxKeys = 1000;

}  // namespace

size_t JsonEnd(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (quoted) {
      i += letter == '\\';
      quoted = letter != '"';
    } else if (letter == '"') {
      quoted = true;
    } else if ((letter == '{' || letter == '[') && ++depth > kMaxDepth) {
      throw InputError(fmt::format("the JSON is nested past the limit of {} levels", kMaxDepth));
    } else if ((letter == '}' || letter == ']') && --depth <= 0) {
      return i + 1;
    }
  }
  return text.size();
}

json ParseJson(std::string_view text) {
  // Checking the depth first keeps hostile nesting from the parser.
  text = Trim(text);
  if (JsonEnd(text) != text.size()) throw InputError("more text follows the JSON's closing bracket");
  std::vector<std::vector<std::string>> keys;
  const auto reject_repeats = [&](int, json::parse_event_t event, json& parsed) {
    if (event == json::parse_event_t::object_start) keys.emplace_back();
    if (event == json::parse_event_t::object_end) keys.pop_back();
    if (event != json::parse_event_t::key) return true;
    std::string key = Lower(parsed.get_ref<const std::string&>());
    if (std::ranges::count(keys.back(), key) > 0) throw InputError(fmt::format("the field '{}' is given twice", key));
    if (keys.back().size() >= kMaxKeys)
      throw InputError(fmt::format("a JSON object has more than {} fields", kMaxKeys));
    keys.back().push_back(std::move(key));
    return true;
  };
  try {
    return json::parse(text, reject_repeats);
  } catch (const json::exception& error) {
    const std::string_view what = error.what();
    throw InputError(fmt::format("malformed JSON: {}", what.substr(what.find("] ") + 2)));
  }
}

std::string ScalarText(const json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

}  // namespace attnfuzz
