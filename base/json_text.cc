#include "base/json_text.h"

#include <nlohmann/json.hpp>
#include <set>

#include "base/errors.h"
#include "base/limits.h"
#include "base/words.h"

namespace attnfuzz {
namespace {

// Finds malformed text and bad keys. The library's parser callback would take quadratic time on a list of objects.
class Checker : public json::json_sax_t {
 public:
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_array(size_t) override { return true; }
  bool end_array() override { return true; }

  bool start_object(size_t) override {
    keys_.emplace_back();
    return true;
  }

  bool end_object() override {
    keys_.pop_back();
    return true;
  }

  bool key(string_t& name) override {
    if (!keys_.back().insert(Lowercase(name)).second)
      throw InputError("the field '{}' is given twice", Excerpt(Lowercase(name)));
    if (keys_.back().size() > limits::kMembers)
      throw InputError("a JSON object is past the limit of {} fields", limits::kMembers);
    return true;
  }

  bool parse_error(size_t, const std::string&, const json::exception& error) override {
    const std::string_view what = error.what();
    throw InputError("malformed JSON: {}", Excerpt(what.substr(what.find("] ") + 2)));
  }

 private:
  std::vector<std::set<std::string>> keys_;
};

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
    } else if ((letter == '{' || letter == '[') && ++depth > limits::kNesting) {
      throw InputError("the JSON is nested past the limit of {} levels", limits::kNesting);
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
  Checker checker;
  json::sax_parse(text, &checker);
  return json::parse(text);
}

std::string DumpJson(const json& value, int indent) {
  return value.dump(indent, ' ', false, json::error_handler_t::replace);
}

std::string ScalarText(const json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

}  // namespace attnfuzz
