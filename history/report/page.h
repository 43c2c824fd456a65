// The report as one HTML file.
#pragma once

#include <string>
#include <string_view>

namespace attnfuzz {

// Throws InputError if writing to `path` would replace a database, one of its journals, or anything but a plain file.
void CheckPagePath(const std::string& path, const std::string& database);

// `data` is the JSON text that page.js draws. The file appears whole or not at all. Throws InputError.
void WritePage(const std::string& path, std::string_view data);

}  // namespace attnfuzz
