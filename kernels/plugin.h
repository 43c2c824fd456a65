// Loading a plugin into this process.
#pragma once

#include <string>
#include <vector>

#include "attnfuzz_plugin.h"
#include "cases/outputs.h"

namespace attnfuzz {

// The library stays loaded. Members that an older plugin lacks are null. Throws InputError.
std::vector<attnfuzz_kernel> LoadPlugin(const std::string& path);

// An empty name picks the plugin's only kernel.
attnfuzz_kernel LoadKernel(const std::string& path, const std::string& name);

inline OutputSet OutputsOf(const attnfuzz_kernel& kernel) {
  return OutputSet().set(kOut).set(kLse, kernel.writes_lse != 0);
}

}  // namespace attnfuzz
