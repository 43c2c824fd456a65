#include "kernels/plugin.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "base/errors.h"
#include "base/words.h"
#include "cases/recipe/domain.h"

namespace attnfuzz {

std::vector<attnfuzz_kernel> LoadPlugin(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw InputError("cannot load the plugin: {}", dlerror());
  const auto get = reinterpret_cast<decltype(&attnfuzz_get_plugin)>(dlsym(library, "attnfuzz_get_plugin"));
  const attnfuzz_plugin* plugin = get != nullptr ? get() : nullptr;
  if (plugin == nullptr)
    throw InputError("{} is no attnfuzz plugin: it must define attnfuzz_get_plugin (see attnfuzz_plugin.h)", path);
  if (plugin->abi_major != ATTNFUZZ_ABI_MAJOR) {
    throw InputError(
        "{} was built for ABI version {}, but this attnfuzz has version {}; rebuild it with this "
        "release's attnfuzz_plugin.h",
        path, plugin->abi_major, ATTNFUZZ_ABI_MAJOR);
  }
  if (plugin->kernel_count <= 0 || plugin->kernels == nullptr) throw InputError("{} holds no kernel", path);

  std::vector<attnfuzz_kernel> kernels(plugin->kernel_count);
  const size_t size = plugin->kernels->size;  // The plugin's own idea of the struct sets the array's stride.
  for (size_t n = 0; n < kernels.size(); ++n) {
    std::memcpy(&kernels[n], reinterpret_cast<const char*>(plugin->kernels) + n * size,
                std::min(size, sizeof kernels[n]));
    if (kernels[n].name == nullptr || kernels[n].run == nullptr)
      throw InputError("kernel {} of {} must set size, name and run", n, path);
  }
  return kernels;
}

attnfuzz_kernel LoadKernel(const std::string& path, const std::string& name) {
  const std::vector<attnfuzz_kernel> kernels = LoadPlugin(path);
  std::vector<std::string> names;
  for (const attnfuzz_kernel& kernel : kernels) {
    if (kernel.name == name || (name.empty() && kernels.size() == 1)) return kernel;
    names.emplace_back(kernel.name);
  }
  const std::string problem = name.empty() ? "several kernels: add :NAME" : fmt::format("no kernel '{}'", name);
  throw InputError("{} holds {} (it has {}){}", path, problem, fmt::join(names, ", "), Suggestion(name, names));
}

OutputSet OutputsOf(const attnfuzz_kernel& kernel) {
  const OutputSet gradients = OutputSet(kEveryGradient).set(kDsinks, kernel.writes_dsinks != 0);
  return OutputSet().set(kOut).set(kLse, kernel.writes_lse != 0) | (kernel.backward != nullptr ? gradients : 0);
}

std::string DomainOf(const attnfuzz_kernel& kernel) {
  const std::string declared = kernel.domain != nullptr ? kernel.domain : "";
  if (kernel.backward != nullptr) return declared + " backward=any";
  if (Domain::ParseDeclared(declared).Allows(GetField("backward"), 1))
    throw InputError("the domain of {} names backward, but its descriptor has no such entry point", kernel.name);
  return declared;
}

int32_t RunKernel(const attnfuzz_kernel& kernel, attnfuzz_call call) {
  call.user = kernel.user;
  const int32_t status = kernel.run(&call);
  const bool goes_on =
      status == ATTNFUZZ_OK && kernel.backward != nullptr && attnfuzz_find_tensor(&call, "dout") != nullptr;
  return goes_on ? kernel.backward(&call) : status;
}

}  // namespace attnfuzz
