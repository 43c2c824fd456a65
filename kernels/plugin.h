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

OutputSet OutputsOf(const attnfuzz_kernel& kernel);

// What it declares, and `backward` if it has that entry point. Throws InputError if it asks for that without one.
std::string DomainOf(const attnfuzz_kernel& kernel);

// Both entry points, or as many as the call needs. Returns the last status.
int32_t RunKernel(const attnfuzz_kernel& kernel, attnfuzz_call call);

}  // namespace attnfuzz
