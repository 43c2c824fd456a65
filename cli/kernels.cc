#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "cli/config.h"
#include "cli/text.h"
#include "harness/catalog.h"

namespace attnfuzz {
namespace {

// An adapter is usable if its library is in the Python that it would run in.
std::vector<std::pair<BundledKernel, std::string>> WithTheirPython(const std::string& flag) {
  const Config config = Config::Find(std::filesystem::current_path());
  std::map<std::string, std::vector<BundledKernel>> by_python;
  std::vector<std::pair<BundledKernel, std::string>> kernels;
  for (const BundledKernel& kernel : BundledKernels()) {
    const std::string python = !kernel.python  ? ""
                               : !flag.empty() ? flag
                                               : Settings::Parse(kernel.name, config.For(kernel.name)).python;
    if (kernel.python && !by_python.contains(python)) by_python[python] = BundledKernels("", python);
    kernels.emplace_back(
        kernel.python ? *std::ranges::find(by_python[python], kernel.name, &BundledKernel::name) : kernel, python);
  }
  return kernels;
}

ExitCode ListKernels(const std::string& python_flag, const Context& context) {
  nlohmann::json objects = nlohmann::json::array();
  std::vector<std::vector<std::string>> rows = {{"kernel", "usable", "notes"}};
  for (const auto& [kernel, python] : WithTheirPython(python_flag)) {
    objects.push_back({{"kernel", kernel.name},
                       {"usable", kernel.usable},
                       {"python", kernel.python ? nlohmann::json(python) : nlohmann::json()},
                       {"install", kernel.usable ? nlohmann::json() : nlohmann::json(kernel.install)}});
    std::string notes = kernel.allow.empty() ? "" : fmt::format("allows {}", fmt::join(kernel.allow, ", "));
    if (kernel.device == "cuda") notes += std::string(notes.empty() ? "" : "; ") + "needs a GPU";
    if (!kernel.usable)
      notes = kernel.python ? fmt::format("not in {}: {}, or name another --python", python, kernel.install)
                            : kernel.install;
    rows.push_back({kernel.name, kernel.usable ? "yes" : "no", notes});
  }
  context.json ? PrintJson(objects) : PrintTable(rows);
  return kExitClean;
}

}  // namespace

Action DefineKernels(Command& command) {
  auto& python = command.Make<std::string>();
  command.Option("--python", python, "EXE", "The interpreter in which to look for the adapters' libraries");
  command.Examples({"attnfuzz kernels --python .venv/bin/python"});
  return [&](const Context& context) { return ListKernels(python, context); };
}

}  // namespace attnfuzz
