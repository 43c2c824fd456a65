// The part of compare.h that is about words.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "base/words.h"
#include "history/drift/compare.h"

namespace attnfuzz {
namespace {

// As a multiple or as a percentage, whichever suits `estimate`, so that an interval has one unit.
std::string FactorText(double factor, double estimate) {
  if (estimate < 2 && estimate > 0.5) return fmt::format("{:+.1f}%", 100 * (factor - 1));
  return factor >= 100 ? fmt::format("x{:.0f}", factor) : fmt::format("x{:.3g}", factor);
}

// The old and the new version of each library.
std::map<std::string, std::array<std::string, 2>> Versions(const EntryInfo& before, const EntryInfo& after) {
  std::map<std::string, std::array<std::string, 2>> versions;
  for (const int side : {0, 1}) {
    const auto parsed = json::parse((side == 0 ? before : after).versions, nullptr, false);
    if (!parsed.is_object()) continue;
    for (const auto& [name, value] : parsed.items()) versions[name][side] = ScalarText(value);
  }
  return versions;
}

}  // namespace

std::vector<std::string> Differences(const Snapshot& before, const Snapshot& after) {
  std::vector<std::string> notes;
  const auto differ = [&](std::string_view what, const std::string& a, const std::string& b, bool times = false) {
    if (a == b) return;
    notes.push_back(fmt::format("{}: {} -> {}{}", what, a.empty() ? "none" : a, b.empty() ? "none" : b,
                                times ? "; times are not compared" : ""));
  };
  const EntryInfo &a = before.entry.info, &b = after.entry.info;
  differ("the kernel differs", a.kernel, b.kernel);
  differ("the machine differs", before.entry.machine, after.entry.machine, true);
  differ("the device differs", a.device, b.device, true);
  differ("threads differ", std::to_string(a.threads), std::to_string(b.threads), true);
  differ("allowances differ", a.allow, b.allow);
  for (const auto& [name, both] : Versions(a, b)) differ("the version of " + name + " differs", both[0], both[1]);

  int64_t added = 0, failing = 0;
  for (const auto& [id, sample] : after.samples) {
    if (before.samples.contains(id)) continue;
    added += 1;
    failing += sample.outcome && IsFailure(sample.outcome->verdict) ? 1 : 0;
  }
  const int64_t dropped = std::ssize(before.samples) - (std::ssize(after.samples) - added);
  if (added + dropped > 0) {
    notes.push_back(fmt::format("cases without a partner: {} in the old run, {} in the new{}", dropped, added,
                                failing > 0 ? fmt::format(", {} of them failing", failing) : ""));
  }
  return notes;
}

double ParseThreshold(const std::string& text) {
  const std::string_view trimmed = Trim(text);
  const bool percent = trimmed.ends_with('%');
  const std::optional<double> number = ParseNumber(Trim(trimmed.substr(0, trimmed.size() - (percent ? 1 : 0))));
  // A bare 5 is more likely 5% than 500%, and a wrong guess would let everything through.
  if (!number || *number < 0 || (!percent && *number >= 1))
    throw InputError("--threshold takes a share such as 5% or 0.05, not '{}'", text);
  return percent ? *number / 100 : *number;
}

std::string ChangeText(const Change& change) {
  const std::string where = change.slice.empty() ? "all cases" : change.slice;
  const std::string cases = fmt::format("{} case{}", change.cases, change.cases == 1 ? "" : "s");
  if (change.metric == "verdict") {
    return fmt::format("verdict {} -> {} on {}, {} of {}", change.from, change.to, where, change.moved, cases);
  }
  return fmt::format("{} {} ({} to {}) on {}, {}", change.metric, FactorText(change.factor, change.factor),
                     FactorText(change.low, change.factor), FactorText(change.high, change.factor), where, cases);
}

}  // namespace attnfuzz
