// Where the CUDA oracle's test and benchmark find its module.
#pragma once

#include "base/paths.h"

namespace attnfuzz {

inline constexpr const char* kCudaOracleModule = "lib/attnfuzz/cuda_oracle.so";

// The file under the nearest folder above this program that has it, in a build folder or an installed tree.
inline fs::path BuiltFile(const fs::path& file) {
  fs::path folder = fs::canonical("/proc/self/exe").parent_path();
  while (folder.has_relative_path() && !fs::exists(folder / file)) folder = folder.parent_path();
  return folder / file;
}

}  // namespace attnfuzz
