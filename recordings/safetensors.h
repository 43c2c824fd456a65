// The safetensors format: the length of a JSON header, the header, and the tensors' bytes.
#pragma once

#include <string_view>

#include "base/paths.h"
#include "recordings/arrays.h"

namespace attnfuzz {

// Throws InputError. See Arrays for `borrows`.
Arrays ParseSafetensors(std::string_view bytes, bool borrows = false);

void WriteSafetensors(const fs::path& path, const Arrays& arrays);
std::string SafetensorsBytes(const Arrays& arrays);

}  // namespace attnfuzz
