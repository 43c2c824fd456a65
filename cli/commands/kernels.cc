#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "base/paths.h"
#include "base/words.h"
#include "cli/command.h"
#include "cli/flags/config.h"
#include "cli/output/text.h"
#include "harness/catalog.h"

namespace attnfuzz {
namespace {

std::string Notes(const BundledKernel& kernel, const std::string& python) {
  if (!kernel.usable && !kernel.python) return kernel.install;
  if (!kernel.usable) return fmt::format("not in {}: {}, or name another --python", python, kernel.install);
  std::vector<std::string> notes;
  if (kernel.device == "cuda") notes.emplace_back("needs a GPU");
  if (kernel.untried) notes.emplace_back("untried");
  if (!kernel.allow.empty()) notes.push_back(fmt::format("allows {}", fmt::join(kernel.allow, ", ")));
  return Join(notes, "; ");
}

ExitCode ListKernels(const std::string& python_flag, const Context& context) {
  const Config config = Config::Find(fs::current_path());
  std::map<std::string, std::vector<BundledKernel>> by_python;
  json objects = json::array();
  std::vector<std::vector<std::string>> rows = {{"kernel", "usable", "notes"}};
  for (BundledKernel kernel : BundledKernels()) {
    std::string python;
    if (kernel.python) {  // An adapter is usable if its library is in the Python that it would run in.
      python = python_flag.empty() ? Settings::Parse(kernel.name, config.For(kernel.name)).python : python_flag;
      if (!by_python.contains(python)) by_python[python] = BundledKernels("", python);
      kernel = *std::ranges::find(by_python[python], kernel.name, &BundledKernel::name);
    }
    objects.push_back({{"kernel", kernel.name},
                       {"usable", kernel.usable},
                       {"needs_gpu", kernel.device == "cuda"},
                       {"untried", kernel.untried},
                       {"python", kernel.python ? json(python) : json()},
                       {"install", kernel.usable ? json() : json(kernel.install)}});
    rows.push_back({kernel.name, kernel.usable ? "yes" : "no", Notes(kernel, python)});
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
