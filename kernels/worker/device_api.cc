#include "kernels/worker/device_api.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include "base/errors.h"
#include "base/paths.h"

namespace attnfuzz::cuda {
namespace {

Driver Load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw InputError("--device cuda needs the NVIDIA driver: {}", dlerror());
  const auto find = [&](const char* symbol) {
    if (void* address = dlsym(library, symbol)) return address;
    throw InputError("the NVIDIA driver is too old: libcuda.so.1 lacks {}", symbol);
  };
  Driver driver{};
#define ATTNFUZZ_FIND(name, symbol, parameters) driver.name = reinterpret_cast<decltype(driver.name)>(find(#symbol));
  ATTNFUZZ_DRIVER_FUNCTIONS(ATTNFUZZ_FIND)
#undef ATTNFUZZ_FIND
  return driver;
}

std::string ErrorText(CUresult code) {
  const char *name = nullptr, *meaning = nullptr;
  if (Api().cuGetErrorName(code, &name) != kSuccess || Api().cuGetErrorString(code, &meaning) != kSuccess)
    return fmt::format("CUDA error {}", code);
  return fmt::format("{} ({})", name, meaning);
}

}  // namespace

const Driver& Api() {
  static const Driver kDriver = Load();
  return kDriver;
}

std::string DriverRelease() {
  constexpr std::string_view kPrefix = "libcuda.so.";
  Dl_info info{};
  if (dladdr(reinterpret_cast<void*>(Api().cuInit), &info) == 0) return "";
  std::error_code unreadable;
  const std::string file = fs::canonical(info.dli_fname, unreadable).filename();
  return file.starts_with(kPrefix) && !file.starts_with("libcuda.so.1") ? file.substr(kPrefix.size()) : "";
}

Error::Error(CUresult code) : std::runtime_error(ErrorText(code)), code_(code) {}

}  // namespace attnfuzz::cuda
