#include "harness/settings.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "base/json_text.h"
#include "base/paths.h"
#include "base/words.h"
#include "harness/process.h"

namespace attnfuzz {
namespace {

double Positive(const std::string& text, std::string_view name) {
  const double value = ParseNumber(text).value_or(0);
  if (value <= 0) throw InputError("--{} must be a positive number, not '{}'", name, text);
  return value;
}

// Numbers, booleans and null stay what they are, in JSON's or Python's spelling. Anything else is a string.
std::string ParamValue(const std::string& text) {
  if (text == "True" || text == "False") return Lowercase(text);
  if (text == "None") return "null";
  const json value = json::parse(text.starts_with('[') || text.starts_with('{') ? "" : text, nullptr, false);
  return DumpJson(value.is_discarded() ? json(text) : value);
}

void AddParam(Settings& settings, const std::string& text) {
  const size_t equals = std::min(text.find('='), text.size());
  const std::string name(Trim(text.substr(0, equals)));
  std::vector<std::string> values = Split(text.substr(std::min(equals + 1, text.size())), ",");
  if (name.empty() || values.empty()) throw InputError("--param takes NAME=VALUE[,VALUE...], not '{}'", text);
  std::ranges::transform(values, values.begin(), ParamValue);
  settings.params[name] = values;
}

void Apply(Settings& settings, const std::string& name, const std::string& text) {
  const std::map<std::string, std::string*> strings = {{"folder", &settings.folder}, {"python", &settings.python},
                                                       {"device", &settings.device}, {"commit", &settings.commit},
                                                       {"repo", &settings.repo},     {"known", &settings.known}};
  const std::map<std::string, bool*> switches = {
      {"all-rows", &settings.all_rows}, {"strict", &settings.strict}, {"track-only", &settings.track_only}};
  if (strings.contains(name)) *strings.at(name) = text;
  if (switches.contains(name)) *switches.at(name) = text == "true";
  if (name == "allow") settings.allow |= ParseAllowances(text);
  if (name == "invariant") settings.invariants |= ParseInvariants(text);
  if (name == "empty-rows") settings.empty_rows = ParseEmptyRows(text);
  if (name == "padded-rows") settings.padded_rows = ParseEmptyRows(text);
  if (name == "layout") settings.layout = GetField(name).Text(GetField(name).Parse(text));
  if (name == "timeout") settings.timeout = ParseDuration(text, "--timeout");
  if (name == "max-rms") settings.max_rms = Positive(text, name);
  if (name == "threads") settings.threads = static_cast<int>(std::clamp(Positive(text, name), 1.0, 4096.0));
  if (name == "only") settings.only = settings.only & Domain::Parse(text);
  if (name == "no-corners" && text == "true") settings.only = settings.only & Domain::Parse(name);
  if (name == "backward" || (name == "no-backward" && text == "true")) {
    const bool wanted = name == "backward" && text == "true";
    if (settings.backward == !wanted) throw InputError("--backward and --no-backward exclude each other");
    settings.backward = wanted;
    if (!wanted) settings.only = settings.only & Domain::Parse("backward=no");
  }
  if (name == "param") AddParam(settings, text);
  if (name == "oracle") {
    settings.exact = Lowercase(text) == "exact";
    if (!settings.exact && Lowercase(text) != "fast") throw InputError("--oracle is fast or exact, not '{}'", text);
  }
}

}  // namespace

std::span<const SettingInfo> SettingInfos() {
  using enum SettingInfo::Kind;
  static const std::vector<SettingInfo> kInfos = {
      {"python", kPath, "EXE", "The interpreter of a Python kernel. Default: $ATTNFUZZ_PYTHON, or else python3"},
      {"device", kValue, "D", "cpu, cuda, cuda:1, or in Python any torch device. Default: a plugin's own, or else cpu"},
      {"allow", kList, "A,B",
       "Roundings that the kernel makes: prescale, low-scores, tf32, split, rounded-sum, low-lse, low-sums, ... One "
       "such as dv:low-sums holds for that output alone"},
      {"invariant", kList, "A,B", "What its bits must not depend on: repeat, batch, chunks, placement, hidden, or all"},
      {"empty-rows", kValue, "RULE", "What a row with no visible key holds: zero, nan or any"},
      {"padded-rows", kValue, "RULE", "What the rows past a sequence's length hold: any (the default), zero or nan"},
      {"only", kList, "CASES",
       "Narrow the cases: dtype=f16,bf16  kv_len=1..4096  kv_len%128=0  q_len=kv_len  contiguous  plain"},
      {"no-corners", kSwitch, "", "Leave out what models rarely do, such as zero sizes, NaN in Q or a scale of zero"},
      {"backward", kSwitch, "", "Test the backward pass too. Default: if the kernel has one of its own"},
      {"no-backward", kSwitch, "", "Test only the forward pass"},
      {"param", kList, "NAME=A,B", "A keyword of the kernel's own, drawn and minimized with the case"},
      {"layout", kValue, "L", "A Python kernel's layout, if the probe reads it wrong: BHSD, BSHD or BSH"},
      {"strict", kSwitch, "", "Fail on corners and refusals too"},
      {"max-rms", kValue, "X", "Also fail where the RMS error is over X times that of correct rounding"},
      {"track-only", kSwitch, "", "Log the figures, but fail on no finite error"},
      {"known", kPath, "FILE", "Findings that do not fail the run, as `attnfuzz findings --as-known` prints them"},
      {"oracle", kValue, "O", "fast (f64, audited) or exact (multiprecision throughout)"},
      {"all-rows", kSwitch, "", "Judge every row of a large case, not a sample"},
      {"timeout", kValue, "T", "When a small call counts as hung. Default: 2s, or 5s in Python"},
      {"threads", kValue, "N", "Threads for the kernel. Default: 1"},
      {"commit", kValue, "ID", "The commit to log. Default: the kernel's git HEAD, or its package's version"},
      {"repo", kPath, "DIR", "The repository whose HEAD is logged"},
  };
  return kInfos;
}

SettingTexts Overlay(SettingTexts base, const SettingTexts& overrides) {
  for (const auto& [name, texts] : overrides) {
    const auto info = std::ranges::find(SettingInfos(), name, &SettingInfo::name);
    if (texts.empty()) continue;
    if (const std::string opposite = name.starts_with("no-") ? name.substr(3) : "no-" + name;
        !overrides.contains(opposite))
      base.erase(opposite);
    if (info == SettingInfos().end() || info->kind != SettingInfo::kList) base[name].clear();
    base[name].insert(base[name].end(), texts.begin(), texts.end());
  }
  return base;
}

Settings Settings::Parse(std::string kernel, SettingTexts texts) {
  Settings settings{.kernel = std::move(kernel), .texts = std::move(texts), .folder = fs::current_path()};
  settings.python = EnvironmentOr("ATTNFUZZ_PYTHON", settings.python);
  for (const auto& [name, values] : settings.texts) {
    for (const std::string& text : values) Apply(settings, name, text);
  }
  return settings;
}

std::string Settings::Stored() const {
  json stored = texts;
  stored["folder"] = {folder};
  return DumpJson(stored);
}

SettingTexts Settings::ParseStored(const std::string& stored) { return json::parse(stored).get<SettingTexts>(); }

double ParseDuration(const std::string& text, std::string_view what) {
  const std::map<std::string, double> units = {{"", 1},   {"ms", 1e-3}, {"s", 1},    {"sec", 1},
                                               {"m", 60}, {"min", 60},  {"h", 3600}, {"d", 86400}};
  const std::string lower = Lowercase(Trim(text));
  double seconds = 0;
  for (size_t at = 0; at < lower.size() && seconds >= 0;) {
    const size_t unit = std::min(lower.find_first_not_of("0123456789. ", at), lower.size());
    const size_t end = std::min(lower.find_first_of("0123456789. ", unit), lower.size());
    const auto count = ParseNumber(lower.substr(at, unit - at));
    const auto size = units.find(lower.substr(unit, end - unit));
    seconds = count && size != units.end() ? seconds + *count * size->second : -1;
    at = end;
  }
  if (seconds <= 0) throw InputError("{} takes a time such as 90s, 5m or 8h, not '{}'", what, text);
  return seconds;
}

int64_t ParseSize(const std::string& text, std::string_view what) {
  constexpr double kLeastBareBytes = 1e5;  // A smaller number surely lacks its unit.
  std::map<std::string, double> units = {{"", 1}, {"b", 1}};
  for (int power = 1; const std::string prefix : {"k", "m", "g", "t"}) {
    units[prefix] = units[prefix + "b"] = std::pow(1000, power);
    units[prefix + "i"] = units[prefix + "ib"] = std::pow(1024, power++);
  }
  const std::string lower = Lowercase(Trim(text));
  const size_t end = lower.find_last_of("0123456789. ") + 1;
  const auto count = ParseNumber(lower.substr(0, end));
  const auto unit = units.find(lower.substr(end));
  if (!count || unit == units.end() || *count * unit->second < (unit->second == 1 ? kLeastBareBytes : 1))
    throw InputError("{} takes a size such as 500MB or 20GB, not '{}'", what, text);
  return static_cast<int64_t>(std::min(*count * unit->second, 1e18));
}

}  // namespace attnfuzz
