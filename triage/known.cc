#include "triage/known.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/errors.h"
#include "base/json_text.h"
#include "base/limits.h"
#include "base/paths.h"
#include "base/words.h"
#include "db/lookup.h"
#include "harness/identity.h"
#include "recordings/arrays.h"
#include "triage/causes.h"
#include "triage/regions.h"

namespace attnfuzz {
namespace {

constexpr double kErrorMargin = 4;  // An entry covers errors up to this many times its own.
constexpr std::string_view kSeparators = " \t:,;#";
constexpr const char* kAdvice = "`attnfuzz findings --as-known` prints the lines";

std::string_view PastSeparators(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kSeparators), text.size()));
}

KnownEntry ParseEntry(const json& object) {
  const std::vector<std::string> keys = {"kernel", "kind", "invariant", "output", "region", "error", "fits", "message"};
  for (const auto& [key, value] : object.items())
    if (std::ranges::count(keys, key) == 0) throw InputError("unknown key '{}'{}", Excerpt(key), Suggestion(key, keys));
  const auto member = [&](const char* key, bool (json::*is_right)() const noexcept, const char* what) -> const json& {
    if (!object.contains(key) || !(object[key].*is_right)())
      throw InputError("'{}' must be {}; {}", key, what, kAdvice);
    return object[key];
  };
  const auto text = [&](const char* key) { return member(key, &json::is_string, "a string").get<std::string>(); };

  const std::optional<Verdict> kind = ParseVerdict(Lowercase(text("kind")));
  if (!kind || *kind < Verdict::kRefused) throw InputError("'{}' is no kind of failure", Excerpt(text("kind")));
  KnownEntry entry{.kernel = text("kernel"), .kind = *kind, .region = Domain::Parse(text("region"))};
  if (kind == Verdict::kBitsDiffer) entry.invariant = ParseInvariant(text("invariant"));
  if (IsNumeric(*kind)) entry.error = member("error", &json::is_number, "a number");
  if (object.contains("message") || GoesByMessage(*kind, "")) entry.message = text("message");
  if (object.contains("fits")) entry.fits = Reading::FromNames(Split(text("fits"), ", ")).Names();
  for (const std::string& name : Split(object.contains("output") ? Lowercase(text("output")) : "", ", ")) {
    if (!GradientOf(name)) throw InputError("'output' lists dq, dk, dv or dsinks, not '{}'", Excerpt(name));
    entry.gradients.set(*GradientOf(name));
  }
  return entry;
}

}  // namespace

bool KnownEntry::Covers(Trial& trial, const Kernel& tested, const Result& failure) const {
  // A convention shows as any wrong number, and a fault that breaks only rows here may break an element elsewhere.
  const bool any_number = !fits.empty() || (kind == Verdict::kInaccurate && !IsPastMaxRms(kind, message));
  if (!IsAlike(any_number ? Verdict::kOverBudget : kind, invariant, message, failure)) return false;
  if (gradients.any() && !gradients[failure.FailedGradient().value_or(kOut)]) return false;
  if (IsNumeric(kind) && !(failure.error.excess <= kErrorMargin * error)) return false;
  if (!HoldsAny(region, Views(trial.c(), tested.descriptor().domain))) return false;
  return fits.empty() || !IsFailure(Rejudge(trial, tested, failure, Reading::FromNames(fits)).result.verdict);
}

void KnownFindings::ReadLine(std::string_view text, const std::string& place) {
  const std::string_view id = text.substr(0, std::min(text.find_first_of(kSeparators), text.find('{')));
  if (!LooksLikeId(id) || id.size() < 6)
    throw InputError("expected a finding's id, not '{}'; {}", Excerpt(id.empty() ? text : id), kAdvice);
  const std::string_view rest = PastSeparators(text.substr(id.size()));
  if (!rest.starts_with('{')) return bare_.push_back({place, Lowercase(id), std::string(rest)});

  const size_t end = std::min(JsonEnd(rest), rest.size());
  KnownEntry entry = ParseEntry(ParseJson(rest.substr(0, end)));
  const std::string_view reason = PastSeparators(rest.substr(end));
  entry.id = Lowercase(id);
  entry.reason = reason.empty() ? "no reason given" : reason;
  for (const KnownEntry& other : entries_) {
    if (other.id == entry.id && other.kernel != entry.kernel)
      throw InputError("{} is listed for {} already; give this line another id", entry.id, other.kernel);
  }
  ids_.push_back(entry.id);
  entries_.push_back(std::move(entry));
}

KnownFindings KnownFindings::Read(const std::string& path) {
  KnownFindings known;
  CheckFileBytes(path, limits::kKnownBytes);
  std::istringstream lines(ReadTextFile(path));
  int number = 0;
  for (std::string line; ++number, std::getline(lines, line);) {
    const std::string_view text = Trim(line);
    if (text.find('\r') != std::string_view::npos)
      throw InputError(path + " must end its lines with LF or CRLF, not CR");
    if (text.empty() || text.starts_with('#')) continue;
    const std::string place = fmt::format("{}, line {}", path, number);
    Within(place, [&] { known.ReadLine(text, place); });
  }
  return known;
}

KnownFindings KnownFindings::Of(const Settings& settings) {
  if (settings.known.empty()) return {};
  KnownFindings known = Read(settings.known);
  const KernelPlace place(settings);
  const std::string folder = fs::path(settings.known).parent_path();
  std::erase_if(known.entries_, [&](const KnownEntry& entry) { return !place.HasName(entry.kernel, folder); });
  return known;
}

const KnownEntry* KnownFindings::FirstCovering(Trial& trial, const Kernel& kernel, const Result& failure) const {
  const auto found =
      std::ranges::find_if(entries_, [&](const KnownEntry& entry) { return entry.Covers(trial, kernel, failure); });
  return found == entries_.end() ? nullptr : &*found;
}

const KnownEntry* KnownFindings::Covering(Trial& trial, const Kernel& kernel, const Result& failure) const {
  if (entries_.empty() || !failure.FailedGradient() || !failure.message.empty())
    return FirstCovering(trial, kernel, failure);
  if (IsFailure(WithoutCovered(trial, kernel, failure).verdict)) return nullptr;
  return FirstCovering(trial, kernel, trial.WithGradients(failure, OutputSet().set(*failure.FailedGradient()), kernel));
}

Result KnownFindings::WithoutCovered(Trial& trial, const Kernel& kernel, const Result& failure) const {
  if (entries_.empty() || !failure.FailedGradient()) return failure;
  OutputSet left = kEveryGradient;
  for (const Output& output : kGradients) {
    if (failure.failed[output.id] &&
        FirstCovering(trial, kernel, trial.WithGradients(failure, OutputSet().set(output.id), kernel)) != nullptr)
      left.reset(output.id);
  }
  return trial.WithGradients(failure, left, kernel);
}

std::optional<std::string> KnownFindings::Reason(const std::string& id) const {
  const auto found = std::ranges::find(entries_, id, &KnownEntry::id);
  return found == entries_.end() ? std::nullopt : std::optional(found->reason);
}

bool KnownFindings::Lists(const std::string& id) const { return std::ranges::count(ids_, id) > 0; }

KnownFindings::Advice KnownFindings::OnBareIds(const std::vector<Finding>& findings) const {
  Advice advice;
  for (const BareId& bare : bare_) {
    const auto found =
        std::ranges::find_if(findings, [&](const Finding& finding) { return finding.id.starts_with(bare.id); });
    advice.complete &= found != findings.end();
    advice.text += fmt::format("{}{}: the id {} alone does not say which failures it covers",
                               advice.text.empty() ? "" : "\n", bare.place, bare.id);
    advice.text += found == findings.end()
                       ? fmt::format(", and no finding has it. Delete the line; {} of those that are open", kAdvice)
                       : fmt::format(". Replace the line with this one, from `attnfuzz findings --as-known`:\n{}",
                                     Trim(KnownLine(*found) + " " + bare.reason));
  }
  return advice;
}

std::string KnownLine(const Finding& finding) {
  nlohmann::ordered_json object = {{"kernel", KernelPlace(finding.kernel, finding.settings).PortableName()},
                                   {"kind", Name(finding.kind)},
                                   {"region", finding.reach}};
  if (finding.invariant) object["invariant"] = kInvariants[*finding.invariant].name;
  std::vector<std::string_view> gradients;
  for (const Output& output : kGradients)
    if (finding.spoils[output.id]) gradients.emplace_back(output.name);
  if (!gradients.empty()) object["output"] = Join(gradients, ",");
  if (IsNumeric(finding.kind)) object["error"] = ParseNumber(fmt::format("{:.2g}", finding.error)).value();
  if (!finding.fits.empty()) object["fits"] = Join(finding.fits.front(), ",");
  if (GoesByMessage(finding.kind, finding.detail))
    object["message"] = finding.detail.substr(0, finding.detail.find(kRaisedAt));
  return finding.id + " " + DumpJson(object);
}

bool FailsRun(const Finding& finding, const Settings& settings) {
  return !finding.known && (!finding.corner || settings.strict);
}

}  // namespace attnfuzz
