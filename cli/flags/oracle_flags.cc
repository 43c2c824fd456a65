#include "cli/flags/oracle_flags.h"

#include <algorithm>

namespace attnfuzz {

void OracleFlags::Define(Command& command, const std::vector<std::string>& names) {
  for (const SettingInfo& info : SettingInfos()) {
    if (std::ranges::count(names, info.name) == 0) continue;
    if (info.kind == SettingInfo::kSwitch) {
      command.Flag("--" + info.name, switches_[info.name], info.help);
    } else {
      command.Repeated("--" + info.name, texts_[info.name], info.value_name, info.help);
    }
  }
}

Settings OracleFlags::Resolve() const {
  SettingTexts texts = texts_;
  std::erase_if(texts, [](const auto& setting) { return setting.second.empty(); });
  for (const auto& [name, is_set] : switches_) {
    if (is_set) texts[name] = {"true"};
  }
  return Settings::Parse("", texts);
}

}  // namespace attnfuzz
