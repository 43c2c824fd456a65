// The flags of a command that uses the oracle but runs no kernel.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/command.h"
#include "harness/settings.h"

namespace attnfuzz {

class OracleFlags {
 public:
  // Adds a flag for each of these settings, named as in SettingInfos.
  void Define(Command& command, const std::vector<std::string>& names);

  // Throws InputError.
  Settings Resolve() const;

 private:
  std::map<std::string, bool> switches_;
  SettingTexts texts_;
};

}  // namespace attnfuzz
