#include "cli/flags/kernel_flags.h"

#include <algorithm>

#include "base/errors.h"
#include "base/paths.h"
#include "cli/flags/config.h"
#include "harness/catalog.h"
#include "harness/identity.h"

namespace attnfuzz {
namespace {

Settings Parse(const std::string& kernel, const SettingTexts& texts) {
  Settings settings = Settings::Parse(kernel, texts);
  settings.texts["project"] = ProjectOf(kernel, settings.folder);
  return settings;
}

}  // namespace

void KernelFlags::Define(Command& command) {
  command.Repeated("-k,--kernel", kernels_, "K",
                   "A bundled name or glob, FILE.py:FUNCTION, MODULE:FUNCTION or LIBRARY.so[:NAME]");
  DefineOnly(command, {});
}

void KernelFlags::DefineOnly(Command& command, const std::vector<std::string>& names) {
  for (const SettingInfo& info : SettingInfos()) {
    if (!names.empty() && std::ranges::count(names, info.name) == 0) continue;
    const std::string flag = "--" + info.name;
    switch (info.kind) {
      case SettingInfo::kSwitch: command.Flag(flag, switches_[info.name], info.help); break;
      case SettingInfo::kList: command.Repeated(flag, lists_[info.name], info.value_name, info.help); break;
      default: command.Option(flag, values_[info.name], info.value_name, info.help);
    }
  }
}

SettingTexts KernelFlags::Texts() const {
  SettingTexts texts;
  for (const SettingInfo& info : SettingInfos()) {
    const std::string& name = info.name;
    if (switches_.contains(name) && switches_.at(name)) texts[name] = {"true"};
    if (lists_.contains(name) && !lists_.at(name).empty()) texts[name] = lists_.at(name);
    if (!values_.contains(name) || values_.at(name).empty()) continue;
    texts[name] = {info.kind == SettingInfo::kPath ? AbsoluteSetting(name, values_.at(name), fs::current_path())
                                                   : values_.at(name)};
  }
  return texts;
}

std::vector<Settings> KernelFlags::Resolve(const std::vector<std::string>& fallback) const {
  const Config config = Config::Find(fs::current_path());
  const std::vector<std::string> patterns = HasKernels()               ? kernels_
                                            : config.Kernels().empty() ? fallback
                                                                       : config.Kernels();
  if (patterns.empty()) throw InputError("name a kernel with -k; `attnfuzz kernels` lists the bundled ones");
  std::vector<Settings> kernels;
  const bool on_gpu = Settings::Parse("", Overlay(config.For(""), Texts())).device.starts_with("cuda");
  for (const std::string& name : ExpandKernelNames(patterns, on_gpu)) {
    Settings settings = Parse(name, Overlay(config.For(name), Texts()));
    const auto is_repeat = [&, file = KernelPlace(settings).AbsoluteName()](const Settings& other) {
      return KernelPlace(other).AbsoluteName() == file;
    };
    if (std::ranges::none_of(kernels, is_repeat)) kernels.push_back(std::move(settings));
  }
  return kernels;
}

std::vector<Settings> KernelFlags::ResolveStored(const std::string& kernel, const std::string& stored) const {
  SettingTexts remembered = Settings::ParseStored(stored);
  // These were about that run, and not about how the kernel is called.
  for (const char* name : {"commit", "known", "only", "no-corners", "no-backward"}) remembered.erase(name);
  std::error_code missing;
  if (!fs::is_directory(remembered["folder"].at(0), missing)) remembered.erase("folder");
  const auto recalled = [&](const std::string& name) { return Parse(name, Overlay(remembered, Texts())); };
  if (!HasKernels()) return {recalled(kernel)};
  std::vector<Settings> kernels = Resolve();
  for (Settings& settings : kernels) {
    if (!IsSameKernel(kernel, stored, settings)) continue;
    remembered["folder"] = {settings.folder};
    settings = recalled(settings.kernel);
  }
  return kernels;
}

std::vector<Settings> KernelFlags::ResolveFor(const NamedCases& named, const std::vector<std::string>& fallback) const {
  return named.kernel.empty() ? Resolve(fallback) : ResolveStored(named.kernel, named.settings);
}

RunPlan KernelFlags::RerunPlan(const std::string& command, const NamedCases& named, const Context& context) const {
  RunPlan plan{.command = command, .database = context.db, .pinned = named.cases};
  plan.kernels = ResolveFor(named, {"cpu.*"});
  if (named.finding && named.finding->reruns > 0) plan.tries = static_cast<int>(TriesFor(*named.finding));
  if (named.finding) plan.invariants = Only(named.finding->invariant);
  return plan;
}

}  // namespace attnfuzz
