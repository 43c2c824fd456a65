// attnfuzz.toml: settings for all kernels at its top, and for each kernel in a table [kernel."NAME"].
#pragma once

#include <string>
#include <vector>

#include "harness/settings.h"

namespace attnfuzz {

class Config {
 public:
  // The nearest file from `folder` upward, or an empty configuration. Throws InputError.
  static Config Find(const std::string& folder);

  // The names of its tables, in the file's order.
  std::vector<std::string> Kernels() const;

  // With absolute paths. A table whose name is a glob applies to every kernel that it matches.
  SettingTexts For(const std::string& kernel) const;

 private:
  std::string folder_;
  SettingTexts common_;
  std::vector<std::pair<std::string, SettingTexts>> kernels_;
};

// A path setting as it must be stored. A bare `python` names a program in PATH, and links in its path are kept, since a
// virtual environment is one.
std::string AbsoluteSetting(const std::string& name, const std::string& path, const std::string& folder);

}  // namespace attnfuzz
