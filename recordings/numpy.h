// NumPy's files: an .npy holds one array, and an .npz is a zip archive of them. The readers throw InputError.
// NumPy has no bf16. Two-byte void elements, which ml_dtypes writes, are read as bf16, and bf16 is written as uint16.
#pragma once

#include <functional>
#include <string_view>

#include "base/paths.h"
#include "recordings/arrays.h"

namespace attnfuzz {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Adds the array under `name`. Strings become metadata.
void ParseNpy(std::string_view bytes, std::string_view name, Arrays& arrays);

Arrays ParseNpz(std::string_view bytes);

// A file of which only the start need be in memory, until its header has been checked against its size.
struct LazyFile {
  std::string_view start;  // At least the longest header, or else all of it.
  size_t size = 0;
  std::function<std::string_view()> whole;
};

// A folder or archive consists of NAME.npy files and an optional metadata.json. Other files are left alone.
bool IsNumpyMember(const fs::path& file);
void ParseNumpyMember(const fs::path& path, const LazyFile& file, Arrays& arrays);

Arrays ReadNpyFolder(const fs::path& folder);

// The folder must exist.
void WriteNpyFolder(const fs::path& folder, const Arrays& arrays);

}  // namespace attnfuzz
