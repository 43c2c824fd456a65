#include "cli/flags/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>
#include <toml++/toml.h>

#include <algorithm>

#include "base/errors.h"
#include "base/limits.h"
#include "base/paths.h"
#include "base/words.h"

namespace attnfuzz {
namespace {

std::string ScalarText(const toml::node& node) {
  if (node.is_string()) return **node.as_string();
  if (node.is_boolean()) return **node.as_boolean() ? "true" : "false";
  if (node.is_integer()) return fmt::to_string(**node.as_integer());
  if (node.is_floating_point()) return fmt::format("{:#}", **node.as_floating_point());
  throw InputError("expected a string, a number or a boolean");
}

std::vector<std::string> Texts(const toml::node& node) {
  if (!node.is_array() && !node.is_table()) return {ScalarText(node)};
  std::vector<std::string> texts;
  if (node.is_array()) {
    for (const toml::node& item : *node.as_array()) texts.push_back(ScalarText(item));
  } else {  // param = { num_splits = [1, 4] }
    for (const auto& [name, values] : *node.as_table())
      texts.push_back(fmt::format("{}={}", name.str(), fmt::join(Texts(values), ",")));
  }
  return texts;
}

void ReadSetting(SettingTexts& settings, std::string name, const toml::node& node, const fs::path& file) {
  try {
    name = Lowercase(name);
    std::ranges::replace(name, '_', '-');
    const auto info = std::ranges::find(SettingInfos(), name, &SettingInfo::name);
    if (info == SettingInfos().end()) {
      std::vector<std::string> names = {"kernel"};
      for (const SettingInfo& known : SettingInfos()) names.push_back(known.name);
      const bool is_kernel = node.is_table() && Suggestion(name, names).empty();
      throw InputError("unknown setting '{}'{}", name,
                       is_kernel ? R"(; a kernel's table is [kernel."NAME"])" : Suggestion(name, names));
    }
    if (info->kind == SettingInfo::kSwitch && !node.is_boolean()) throw InputError(name + " is true or false");
    std::vector<std::string> texts = info->kind == SettingInfo::kList ? Texts(node) : std::vector{ScalarText(node)};
    if (info->kind == SettingInfo::kPath) texts = {AbsoluteSetting(name, texts.front(), file.parent_path())};
    Settings::Parse("", {{name, texts}});
    settings[name] = texts;
  } catch (const InputError& error) {
    throw InputError("{}, line {}: {}", file.string(), node.source().begin.line, error.what());
  }
}

// [kernel.torch.flash] nests two tables, where [kernel."torch.flash"] makes one.
void ReadKernel(std::map<uint32_t, std::pair<std::string, SettingTexts>>& by_line, const std::string& kernel,
                const toml::node& node, const fs::path& file) {
  if (!node.is_table()) {
    throw InputError(R"({}, line {}: expected a table such as [kernel."mine.py:attention"])", file.string(),
                     node.source().begin.line);
  }
  SettingTexts settings;
  for (const auto& [key, value] : *node.as_table()) {
    const std::string name(key.str());
    if (kernel.empty() || (value.is_table() && Lowercase(name) != "param")) {
      ReadKernel(by_line, kernel.empty() ? name : kernel + "." + name, value, file);
    } else {
      ReadSetting(settings, name, value, file);
    }
  }
  if (!kernel.empty() && (!settings.empty() || node.as_table()->empty())) {
    by_line[node.source().begin.line * 1000 + node.source().begin.column] = {kernel, settings};
  }
}

bool NestsPast(const toml::node& node, int levels) {
  const auto inner = [&](const toml::node& item) { return NestsPast(item, levels - 1); };
  if (const toml::array* array = node.as_array())
    return levels == 0 || std::any_of(array->begin(), array->end(), inner);
  const toml::table* table = node.as_table();
  return table != nullptr && (levels == 0 || std::any_of(table->begin(), table->end(),
                                                         [&](const auto& item) { return inner(item.second); }));
}

toml::table ReadToml(const std::string& file) {
  CheckFileBytes(file, limits::kConfigBytes);
  const std::string text = ReadTextFile(file);
  CheckBytes(file, text.size(), limits::kConfigBytes);  // A pipe has no size until it is read.
  try {
    toml::table table = toml::parse(text);
    if (NestsPast(table, limits::kNesting))
      throw InputError("{} is nested past the limit of {} levels", file, limits::kNesting);
    return table;
  } catch (const toml::parse_error& error) {
    throw InputError("{}, line {}: {}", file, error.source().begin.line, error.description());
  }
}

}  // namespace

std::string AbsoluteSetting(const std::string& name, const std::string& path, const std::string& folder) {
  if (path.empty() || (name == "python" && path.find('/') == std::string::npos)) return path;
  const char* home = std::getenv("HOME");
  return path.starts_with("~/") && home != nullptr ? home + path.substr(1)
                                                   : (fs::path(folder) / path).lexically_normal().string();
}

Config Config::Find(const std::string& folder) {
  Config config;
  fs::path file = fs::path(folder) / "attnfuzz.toml";
  for (std::error_code unreadable; !fs::exists(file, unreadable);
       file = file.parent_path().parent_path() / file.filename()) {
    if (file.parent_path() == file.root_path()) return config;
  }
  config.folder_ = file.parent_path();
  const toml::table table = ReadToml(file);
  std::map<uint32_t, std::pair<std::string, SettingTexts>> by_line;
  for (const auto& [key, node] : table) {
    const std::string name = Lowercase(key.str());
    name == "kernel" || name == "kernels" ? ReadKernel(by_line, "", node, file)
                                          : ReadSetting(config.common_, name, node, file);
  }
  for (auto& [line, kernel] : by_line) config.kernels_.push_back(std::move(kernel));
  return config;
}

std::vector<std::string> Config::Kernels() const {
  std::vector<std::string> names;
  for (const auto& [name, settings] : kernels_) names.push_back(name);
  return names;
}

SettingTexts Config::For(const std::string& kernel) const {
  SettingTexts texts = common_;
  // The same file may be named from another folder.
  const auto located = [](const std::string& folder, const std::string& name) {
    return (fs::path(folder) / name).lexically_normal();
  };
  for (const auto& [name, settings] : kernels_) {
    const bool same_name = name == kernel || fnmatch(name.c_str(), kernel.c_str(), 0) == 0;
    if (!same_name && located(folder_, name) != located(fs::current_path(), kernel)) continue;
    texts = Overlay(texts, settings);
    if (name == kernel) texts["folder"] = {folder_};
  }
  return texts;
}

}  // namespace attnfuzz
