// Reading JSON within limits, and writing it.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace attnfuzz {

using nlohmann::json;

// Where the object or array at the start of `text` ends. Throws InputError if it nests past 16 levels.
size_t JsonEnd(std::string_view text);

// Throws InputError for malformed text, deep nesting, a key given twice, or an object of more than 1000 keys.
json ParseJson(std::string_view text);

// JSON text that is valid whatever bytes a kernel's messages held.
std::string DumpJson(const json& value, int indent = -1);

// A string without its quotes, and anything else as JSON.
std::string ScalarText(const json& value);

}  // namespace attnfuzz
