#include "triage/causes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "triage/needs.h"
#include "triage/regions.h"

namespace attnfuzz {
namespace {

constexpr double kSlightError = 1.0 / 8;  // Relative to the answer, or to V where the answer cancels.

// Which form a failure needs is left to its region, which may hold several.
std::set<std::string> Stems(const auto& features) {
  std::set<std::string> stems;
  for (const std::string& feature : features) stems.insert(feature.starts_with("form=") ? "form" : feature);
  return stems;
}

// Beside an option, a type, a second head or an exact size is more often what made the fault visible than what it is
// about.
bool IsIncidental(const std::string& feature) {
  return feature == "dtype" || feature == "batch" || feature == "q_heads" || feature == "order of lengths" ||
         IsNarrowFeature(feature);
}

bool IsOption(const std::string& feature) {
  const Field* field = FindField(feature);
  return !IsIncidental(feature) && (field == nullptr || !field->words.empty() || field->IsNumericOption());
}

// The features that another failure must share to have the same cause.
std::set<std::string> Essence(const Finding& finding) {
  std::set<std::string> essence(finding.features.begin(), finding.features.end());
  if (std::ranges::any_of(essence, IsOption)) std::erase_if(essence, IsIncidental);
  if (essence.size() > 1 && std::ranges::any_of(essence, IsOption)) essence.erase("large scores");
  return essence;
}

// A finite bias is one more way to make scores large.
std::set<std::string> Shared(const Finding& finding) {
  std::set<std::string> essence = Essence(finding);
  if (essence.size() > 2) essence.erase("mask_hidden");
  return Stems(essence);
}

// What a finding has to meet another's needs with. An exact size may meet a bound on that size.
std::set<std::string> Offered(const Finding& finding) {
  std::set<std::string> offered = Stems(finding.features);
  for (const std::string& feature : finding.features)
    if (feature.ends_with(" exact")) offered.insert(feature.substr(0, feature.find(' ')));
  return offered;
}

// The size at which a fault starts to show depends on the values.
bool IsNearBound(const Term& term, const Case& c) { return 2 * term.field->get(c) >= term.ranges[0].low; }

// Whether `other`, in one of its spellings, lies in the finding's region. If the finding also fails with its keys
// hidden by a mask, then any mask does for its own way to hide them.
bool HoldsTwin(const Finding& finding, const Finding& other) {
  if (!finding.minimal || finding.features.empty()) return false;
  const Domain region = Domain::Parse(finding.region);
  const auto has_mask = [](const Case& c) { return c.mask != MaskKind::kNone; };
  const auto masked = has_mask(finding.c) ? finding.twins.end() : std::ranges::find_if(finding.twins, has_mask);
  const auto are_masked = [&](const Case& c) { return masked != finding.twins.end() && has_mask(c); };
  const auto is_inside = [&](const Case& twin) {
    return std::ranges::all_of(region.clauses(), [&](const Clause& clause) {
      const Term& term = clause.terms[0];
      return clause.Holds(twin) || (are_masked(twin) && !clause.Holds(*masked)) ||
             (IsLowerBound(term) && term.ranges[0].low > kSmallLength && IsNearBound(term, twin));
    });
  };
  return std::ranges::any_of(other.twins, is_inside) || (are_masked(other.c) && is_inside(other.c));
}

// A kernel whose calls do not repeat keeps no other invariant either.
bool InvariantExplains(std::optional<InvariantId> found, std::optional<InvariantId> seen) {
  return found == seen || (found == kRepeat && seen);
}

// Whether `special` is taken to be `general`'s fault again, with more needs. Both are of one kernel.
bool Subsumes(const Finding& general, const Finding& special) {
  if (general.id == special.id) return true;
  if (general.known || special.known) return false;
  if (general.spoils.any() && (general.spoils & special.spoils).none()) return false;
  if (general.invariant || special.invariant) return InvariantExplains(general.invariant, special.invariant);
  if (special.spoils.any() && general.spoils.none() && !IsNumeric(general.kind)) return false;
  if (IsUnwrittenGradient(general) && IsUnwrittenGradient(special) && (!general.corner || special.corner)) return true;
  if (IsPastMaxRms(general.kind, general.detail) != IsPastMaxRms(special.kind, special.detail)) return false;
  if (general.kind == Verdict::kError) return false;  // Its id stands for its message.
  if (!general.fits.empty()) return !special.fits.empty() && general.fits[0] == special.fits[0];
  if (special.fits.empty() && general.kind == special.kind &&
      (HoldsTwin(general, special) || HoldsTwin(special, general)))
    return true;
  if (general.corner && !special.corner) return false;
  if (IsLossOfPrecision(general) && special.slight) return true;
  const bool overwrites =
      general.kind == Verdict::kMemory && IsNumeric(special.kind);  // A stray write may hit the output.
  if (!KindExplains(general.kind, special.kind) && !overwrites) return false;
  // What fits may fit by chance, which is likely where it needs all the options of a fault that fits nothing.
  if (!special.fits.empty() && std::ranges::count_if(Essence(general), IsOption) < 2) return false;
  if (!general.minimal && general.features.empty()) return false;
  const Domain region = Domain::Parse(general.region);
  // A case may have an exact size or remainder by chance, as 1,025 has that of 65.
  if (!general.features.empty() && std::ranges::none_of(general.features, IsNarrowFeature) &&
      region.Contains(special.c))
    return true;
  if (!std::ranges::includes(Offered(special), Shared(general))) return false;
  // One option's values stand for each other, but each form and each encoding has code of its own.
  return std::ranges::all_of(region.clauses(),
                             [&](const Clause& clause) {
                               const Term& term = clause.terms[0];
                               if (term.field->name == "form" || term.field->name == "kv_dtype")
                                 return clause.Holds(special.c);
                               const bool bounds = IsLowerBound(term) && term.ranges[0].low > kSmallLength &&
                                                   !term.field->Is(Field::kDerived);
                               return !bounds || IsNearBound(term, special.c);
                             }) &&
         (!general.features.empty() || region.Contains(special.c));
}

}  // namespace

bool KindExplains(Verdict found, Verdict seen) {
  return found == seen || ((found == Verdict::kNonfinite || found == Verdict::kOverBudget) && IsNumeric(seen));
}

bool GoesByMessage(Verdict kind, std::string_view detail) {
  return kind == Verdict::kError || kind == Verdict::kRefused || IsPastMaxRms(kind, detail);
}

bool IsAlike(Verdict kind, std::optional<InvariantId> invariant, std::string_view detail, const Result& result) {
  if (!InvariantExplains(invariant, result.invariant)) return false;
  // A wrong forward pass may show in the gradients alone, but never the other way round.
  if (GradientOf(detail) && !result.FailedGradient()) return false;
  if (!KindExplains(kind, result.verdict) || IsPastMaxRms(kind, detail) != IsPastMaxRms(result.verdict, result.message))
    return false;
  return (kind != Verdict::kError && kind != Verdict::kRefused) || Signature(detail) == Signature(result.message);
}

bool IsSlight(const Case& c, const Result& result) {
  if (!result.IsBeyondBudget()) return false;
  if (result.FailedGradient()) return result.error.total <= kSlightError;
  const double error = std::max(std::ldexp(result.figures[kOut].max_error, -static_cast<int>(c.value_gain)),
                                result.figures[kLse].max_error);
  return result.error.total <= kSlightError || (c.recording == 0 && error <= kSlightError / 2);
}

bool IsLossOfPrecision(const Finding& finding) {
  const auto is_option = [](const std::string& feature) { return IsOption(feature) && feature != "own_v_dim"; };
  return finding.slight && finding.fits.empty() && std::ranges::none_of(finding.features, is_option);
}

std::string Signature(std::string_view message) {
  std::string signature;
  for (const char letter : message.substr(0, message.find(kRaisedAt))) {
    if (std::isalpha(static_cast<unsigned char>(letter)) != 0) signature += letter;
  }
  return signature;
}

std::string FindingId(const Finding& finding, const std::string& kernel) {
  if (finding.invariant) {  // A promise is broken or not, whatever that needs.
    return ShortId(fmt::format("{}\n{}\n{}", kernel, kInvariants[*finding.invariant].name, finding.spoils.any()));
  }
  // What a fitting failure needs is an accident of where the search met it.
  std::set<std::string> names = finding.fits.empty() ? Essence(finding) : Stems(finding.fits.front());
  if (names.contains("kv_dtype")) names.insert(GetField("kv_dtype").Text(static_cast<double>(finding.c.kv_dtype)));
  if (const auto gradient = GradientOf(finding.detail))  // A wrong dS may show in dQ first, or in dK.
    names.insert(kOutputs[*gradient == kDk ? kDq : *gradient].name);
  return ShortId(fmt::format("{}\n{}\n{}", kernel, Name(finding.kind), fmt::join(names, "\n")));
}

std::string ShortId(std::string_view text) { return fmt::format("{:08x}", HashBytes(text.data(), text.size()) >> 32); }

void SetReach(Finding& finding, std::string reach) {
  finding.reach = std::move(reach);
  if (finding.kind == Verdict::kError)
    finding.leave_out = LeavingOut(Domain::Parse(finding.reach), finding.c.storage.form);
}

void JoinFinding(std::vector<Finding>& findings, Finding finding) {
  for (auto other = findings.begin(); other != findings.end();) {
    const bool theirs = Subsumes(*other, finding), ours = Subsumes(finding, *other);
    if (!theirs && !ours) {
      ++other;
      continue;
    }
    const auto rank = [](const Finding& f) { return std::tuple(f.corner, !f.minimal, f.kind != Verdict::kOverBudget); };
    const bool better = rank(finding) != rank(*other) ? rank(finding) < rank(*other) : Simpler(finding.c, other->c);
    if (!ours || (theirs && !better)) std::swap(finding, *other);
    finding.count += other->count;
    if (finding.spoils.any()) finding.spoils |= other->spoils;
    finding.error = std::max(finding.error, other->error);
    SetReach(finding, Widened(Domain::Parse(finding.reach), Domain::Parse(other->reach)));
    other = findings.erase(other);
  }
  findings.push_back(std::move(finding));
}

}  // namespace attnfuzz
