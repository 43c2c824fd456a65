// The flags that say how a kernel is run and judged.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "campaign/plan.h"
#include "cli/flags/case_source.h"

namespace attnfuzz {

class KernelFlags {
 public:
  // Adds -k and a flag for each setting.
  void Define(Command& command);

  // For a command that runs no kernel itself: adds a flag for each of these settings, or for all if none is named.
  void DefineOnly(Command& command, const std::vector<std::string>& names);

  bool HasKernels() const { return !kernels_.empty(); }

  // The kernels of -k, or else those of attnfuzz.toml, or else `fallback`, each with its settings from that file under
  // the flags. Throws InputError.
  std::vector<Settings> Resolve(const std::vector<std::string>& fallback = {}) const;

  // A kernel with the settings that a finding or a run stored, under the flags. With -k, those kernels instead.
  std::vector<Settings> ResolveStored(const std::string& kernel, const std::string& stored) const;

  // ResolveStored if the cases come from a stored id, and otherwise Resolve.
  std::vector<Settings> ResolveFor(const NamedCases& named, const std::vector<std::string>& fallback = {}) const;

  // The plan that runs the cases once more on those kernels.
  RunPlan RerunPlan(const std::string& command, const NamedCases& named, const Context& context) const;

  // What the flags alone say, with absolute paths.
  SettingTexts Texts() const;

  // Those as the settings of no kernel. Throws InputError.
  Settings Parsed() const { return Settings::Parse("", Texts()); }

 private:
  std::vector<std::string> kernels_;
  std::map<std::string, bool> switches_;
  std::map<std::string, std::string> values_;
  SettingTexts lists_;
};

}  // namespace attnfuzz
