// JSON from a user's file, within limits.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace attnfuzz {

// Where the object or array at the start of `text` ends. Throws InputError if it nests past 16 levels.
size_t JsonEnd(std::string_view text);

// Throws InputError for malformed text, deep nesting, a key given twice, or an object of more than 1000 keys.
nlohmann::json ParseJson(std::string_view text);

// A string without its quotes, and anything else as JSON.
std::string ScalarText(const nlohmann::json& value);

}  // namespace attnfuzz
