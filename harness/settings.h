// How one kernel is run and judged. Flags, attnfuzz.toml and stored findings all give settings as the same named texts.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cases/recipe/domain.h"
#include "harness/sanitizer.h"
#include "invariants/invariant.h"
#include "oracles/rules.h"

namespace attnfuzz {

using SettingTexts = std::map<std::string, std::vector<std::string>>;

struct SettingInfo {
  enum Kind { kSwitch, kValue, kPath, kList /* Repeats, and adds to what an earlier source gave. */ };
  std::string name;  // As a flag, with dashes.
  Kind kind;
  std::string value_name, help;
};

std::span<const SettingInfo> SettingInfos();

// `base` under `overrides`.
SettingTexts Overlay(SettingTexts base, const SettingTexts& overrides);

struct Settings {
  std::string kernel;  // As -k gave it.
  SettingTexts texts;  // What the rest was parsed from.

  std::string folder;  // Where the kernel runs, and what a relative kernel path starts from.
  std::string python = "python3", device, layout, commit, repo, known;
  OutputAllowances allow;
  Invariants invariants;         // Promised, beside those that the kernel declares.
  std::optional<bool> backward;  // Whether a search draws backward passes. By default the kernel says.
  std::optional<EmptyRows> empty_rows, padded_rows;
  std::optional<double> timeout, max_rms;
  bool exact = false, all_rows = false, strict = false, track_only = false;
  Domain only;
  std::map<std::string, std::vector<std::string>> params;  // The JSON values to draw from, simplest first.
  int threads = 1;
  Sanitizer sanitizer;  // For this run alone: no text gives it, and it is not stored.

  // Throws InputError.
  static Settings Parse(std::string kernel, SettingTexts texts);

  // What a finding or a run remembers: a JSON object of the texts, with the folder.
  std::string Stored() const;
  static SettingTexts ParseStored(const std::string& stored);
};

// "90", "1.5s", "200ms", "5m", "8h", "1h30m" or "2d", in seconds. `what` names it in the InputError.
double ParseDuration(const std::string& text, std::string_view what);

// "500MB", "1.5 G" or "2GiB", in bytes. Likewise.
int64_t ParseSize(const std::string& text, std::string_view what);

}  // namespace attnfuzz
