// The flags of every command that runs a kernel.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/command.h"
#include "harness/settings.h"

namespace attnfuzz {

class KernelFlags {
 public:
  // Adds -k and a flag for each setting.
  void Define(Command& command);

  bool HasKernels() const { return !kernels_.empty(); }

  // The kernels of -k, or else those of attnfuzz.toml, or else `fallback`, each with its settings from that file under
  // the flags. `threads` is the default of --threads. Throws InputError.
  std::vector<Settings> Resolve(const std::vector<std::string>& fallback, int threads) const;

  // A kernel with the settings that a finding or a run stored, under the flags. With -k, those kernels instead.
  std::vector<Settings> ResolveStored(const std::string& kernel, const std::string& stored, int threads) const;

  // What the flags alone say, with absolute paths.
  SettingTexts Texts() const;

 private:
  std::vector<std::string> kernels_;
  std::map<std::string, bool> switches_;
  std::map<std::string, std::string> values_;
  SettingTexts lists_;
};

}  // namespace attnfuzz
