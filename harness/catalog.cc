#include "harness/catalog.h"

#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/errors.h"
#include "base/json_text.h"
#include "base/words.h"
#include "harness/worker.h"

namespace attnfuzz {
namespace {

constexpr double kListSeconds = 60;

// Families that are built only where their library is found.
constexpr const char* kNeedsToolkit = "this attnfuzz was built without CUDA: build it where there are nvcc and a GPU";
const std::map<std::string, std::string> kOptionalFamilies = {
    {"cuda.flash", kNeedsToolkit},
    {"cuda.split", kNeedsToolkit},
    {"ggml.flash", "build attnfuzz with -DATTNFUZZ_GGML=PREFIX, where ggml is installed (conda-forge: llama.cpp)"},
};

fs::path PluginOf(const std::string& family) { return ResourceFolder() / "kernels" / (family + ".so"); }

std::string FamilyOf(const std::string& name) { return name.substr(0, name.find('.')); }

json Adapters() { return json::parse(ReadTextFile(ResourceFolder() / "python/attnfuzz/adapters/index.json")); }

json AskForList(bool python, const Settings& settings, json request) {
  request["list"] = true;
  Worker worker(WorkerLaunch(python, settings, request.dump()));
  const Worker::Received hello = worker.Receive(kListSeconds);
  if (!hello.message) throw InputError("the worker that lists kernels {}", worker.Failure(hello));
  const json answer = json::parse(*hello.message);
  if (answer.contains("error")) throw InputError(answer["error"].get<std::string>());
  return answer.at("kernels");
}

bool IsBundledName(const std::string& name) {
  return name.find_first_of(":/") == std::string::npos && !name.ends_with(".so") && !name.ends_with(".py");
}

}  // namespace

fs::path ProgramPath() {
  static const fs::path kPath = fs::read_symlink("/proc/self/exe");
  return kPath;
}

fs::path ResourceFolder() {
  const fs::path home = ProgramPath().parent_path();
  for (const fs::path& folder : {home / "lib/attnfuzz", home.parent_path() / "lib/attnfuzz"}) {
    if (fs::exists(folder / "attnfuzz-worker")) return folder;
  }
  throw InputError("the folder lib/attnfuzz is missing beside {}; link to the program, do not copy it",
                   ProgramPath().string());
}

std::vector<BundledKernel> BundledKernels(const std::string& family, const std::string& python) {
  const auto wanted = [&](const std::string& name) { return family.empty() || FamilyOf(name) == family; };
  std::set<std::string> families;
  for (const auto& file : fs::directory_iterator(ResourceFolder() / "kernels")) {
    if (file.path().extension() == ".so" && wanted(file.path().stem())) families.insert(file.path().stem());
  }
  std::vector<BundledKernel> kernels;
  for (const std::string& found : families) {
    for (const json& kernel : AskForList(false, Settings(), {{"target", PluginOf(found)}})) {
      kernels.push_back({.name = found + "." + kernel.at("name").get<std::string>(),
                         .domain = kernel.at("domain"),
                         .allow = kernel.at("allow"),
                         .device = kernel.at("device")});
    }
  }
  for (const auto& [name, install] : kOptionalFamilies) {
    if (wanted(name) && !families.contains(FamilyOf(name)))
      kernels.push_back(
          {.name = name, .device = FamilyOf(name) == "cuda" ? "cuda" : "cpu", .usable = false, .install = install});
  }
  const json adapters = Adapters();
  const json states = python.empty() ? json::array() : AskForList(true, Settings{.python = python}, json::object());
  for (const auto& [name, adapter] : adapters.items()) {
    if (!wanted(name)) continue;
    kernels.push_back({.name = name,
                       .python = true,
                       .device = adapter.value("device", ""),
                       .untried = adapter.value("untried", false),
                       .install = adapter.value("install", "")});
    for (const json& state : states) {
      if (state.at("name") == name) kernels.back().usable = state.at("usable");
    }
  }
  return kernels;
}

std::vector<std::string> ExpandKernelNames(const std::vector<std::string>& patterns, bool on_gpu) {
  std::vector<std::string> names;
  const auto add = [&](const std::string& name) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  };
  for (const std::string& pattern : patterns) {
    if (!IsBundledName(pattern)) {
      add(pattern);
      continue;
    }
    if (FamilyOf(pattern) == "cuda_zoo" && !fs::exists(PluginOf("cuda_zoo")))
      throw InputError("{} is not built; {}", pattern, kNeedsToolkit);
    const bool any_family = FamilyOf(pattern).find_first_of("*?[") != std::string::npos;
    std::vector<BundledKernel> matched = BundledKernels(any_family ? "" : FamilyOf(pattern));
    std::erase_if(matched, [&](const BundledKernel& kernel) {
      return fnmatch(pattern.c_str(), kernel.name.c_str(), 0) != 0 || (any_family && !kernel.usable);
    });
    const auto elsewhere = [&](const BundledKernel& kernel) {
      return !kernel.python ? (kernel.device == "cuda") != on_gpu : kernel.device == "cuda" && !on_gpu;
    };
    if (!std::ranges::all_of(matched, elsewhere)) std::erase_if(matched, elsewhere);
    for (const BundledKernel& kernel : matched) {
      if (!kernel.usable) throw InputError("{} is not built; {}", kernel.name, kernel.install);
      add(kernel.name);
    }
    if (!matched.empty()) continue;
    std::vector<std::string> known;
    for (const BundledKernel& kernel : BundledKernels()) known.push_back(kernel.name);
    std::string advice = Suggestion(pattern, known);
    if (advice.empty())
      advice = "; `attnfuzz kernels` lists the bundled ones, and your own is FILE.py:FUNCTION or LIBRARY.so";
    throw InputError("unknown kernel '{}'{}", pattern, advice);
  }
  return names;
}

Target FindTarget(const Settings& settings) {
  const std::string& kernel = settings.kernel;
  if (IsBundledName(kernel)) {
    if (const json adapters = Adapters(); adapters.contains(kernel))
      return {.python = true, .bundled = true, .target = kernel, .device = adapters[kernel].value("device", "cpu")};
    return {.bundled = true, .target = PluginOf(FamilyOf(kernel)), .name = kernel.substr(kernel.find('.') + 1)};
  }
  const size_t colon = kernel.ends_with(".so") ? std::string::npos : kernel.rfind(':');
  const std::string file = kernel.substr(0, colon), member = colon == std::string::npos ? "" : kernel.substr(colon + 1);
  const bool plugin = file.ends_with(".so") || file.find(".so.") != std::string::npos;
  if (!plugin && member.empty()) throw InputError("name the function too, as in -k {}:attention", file);
  if (!plugin && !file.ends_with(".py") && file.find('/') == std::string::npos)
    return {.python = true, .target = kernel, .device = "cpu"};
  const fs::path path = (fs::path(settings.folder) / file).lexically_normal();
  if (!fs::is_regular_file(path)) throw InputError("the kernel's file {} does not exist", path.string());
  if (plugin) return {.target = path, .name = member};
  return {.python = true, .target = path.string() + ":" + member, .device = "cpu"};
}

Launch WorkerLaunch(bool python, const Settings& settings, const std::string& request) {
  Launch launch{.arguments = {ResourceFolder() / "attnfuzz-worker", request}};
  if (python) launch.arguments = {settings.python, ResourceFolder() / "python/attnfuzz/worker/__main__.py", request};
  if (fs::is_directory(settings.folder)) launch.folder = settings.folder;
  // Each library would otherwise take every core, in every job. PJRT_NPROC sizes the pools of XLA.
  for (const char* name : {"OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS",
                           "NUMBA_NUM_THREADS", "RAYON_NUM_THREADS", "PJRT_NPROC", "ATTNFUZZ_THREADS"}) {
    launch.environment[name] = std::to_string(settings.threads);
  }
  return launch;
}

}  // namespace attnfuzz
