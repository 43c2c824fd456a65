#include "fuzz/causes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "fuzz/needs.h"

namespace attnfuzz {
namespace {

bool IsLowerBound(const Term& term) {
  return term.other == nullptr && term.modulus == 0 && !term.negated && std::isinf(term.ranges[0].high);
}

// Which form a failure needs is left to its region, which may hold several.
std::set<std::string> Stems(const auto& features) {
  std::set<std::string> stems;
  for (const std::string& feature : features) stems.insert(feature.starts_with("form=") ? "form" : feature);
  return stems;
}

// The features that another failure must share to have the same cause. Beside an option, a type, a second head or an
// exact size is more often what made the fault visible than what it is about.
std::set<std::string> Essence(const Finding& finding) {
  std::set<std::string> essence(finding.features.begin(), finding.features.end());
  const auto is_incidental = [](const std::string& feature) {
    return feature == "dtype" || feature == "batch" || feature == "q_heads" || feature == "order of lengths" ||
           IsNarrowFeature(feature);
  };
  const auto is_option = [&](const std::string& feature) {
    const Field* field = FindField(feature);
    return !is_incidental(feature) && (field == nullptr || !field->words.empty() || feature == "scale");
  };
  if (std::ranges::any_of(essence, is_option)) std::erase_if(essence, is_incidental);
  if (essence.size() > 1 && std::ranges::any_of(essence, is_option)) essence.erase("large scores");
  return essence;
}

bool IsNumeric(Verdict kind) { return kind >= Verdict::kNonfinite && kind <= Verdict::kNanHidden; }

}  // namespace

std::string Outside(const Domain& region) {
  std::vector<std::string> terms;
  for (const Clause& clause : region.clauses()) {
    const Term& term = clause.terms[0];
    const bool counts = term.field->name == "batch" || term.field->name == "q_heads";
    const bool is_size = term.field->Is(Field::kPlain) || term.field->applies != nullptr;
    if (IsLowerBound(term) && is_size && !counts && term.ranges[0].low <= kSmallLength) continue;
    // A term about a field that a case does not use holds, and so would its opposite.
    if (term.field->applies != nullptr && region.clauses().size() > 1 && term.field->name != "mask") continue;
    std::string text = clause.text;
    const size_t at = text.find_first_of("=!<>"), length = text.find_first_not_of("=!<>", at) - at;
    static const std::map<std::string, std::string> kOpposites = {{"=", "!="}, {"!=", "="}, {">=", "<"},
                                                                  {"<=", ">"}, {">", "<="}, {"<", ">="}};
    terms.push_back(text.replace(at, length, kOpposites.at(text.substr(at, length))));
  }
  return fmt::to_string(fmt::join(terms, "|"));
}

bool KindExplains(Verdict found, Verdict seen) {
  return found == seen || ((found == Verdict::kNonfinite || found == Verdict::kOverBudget) && IsNumeric(seen));
}

std::string Signature(std::string_view message) {
  std::string signature;
  for (const char letter : message) {
    if (std::isalpha(static_cast<unsigned char>(letter)) != 0) signature += letter;
  }
  return signature;
}

bool Subsumes(const Finding& general, const Finding& special) {
  if (general.kernel != special.kernel) return false;
  if (general.id == special.id) return true;
  if (!general.fits.empty() || !special.fits.empty())
    return !general.fits.empty() && !special.fits.empty() && general.fits[0] == special.fits[0];
  if (!KindExplains(general.kind, special.kind) || (general.corner && !special.corner)) return false;
  if (!general.minimal && general.features.empty()) return false;
  const Domain region = Domain::Parse(general.region);
  // A case may have an exact size or remainder by chance, as 1,025 has that of 65.
  if (!general.features.empty() && std::ranges::none_of(general.features, IsNarrowFeature) &&
      region.Contains(special.c))
    return true;
  if (!std::ranges::includes(Stems(special.features), Stems(Essence(general)))) return false;
  // One option's values stand for each other, and the size at which a fault starts to show depends on the values.
  return std::ranges::all_of(region.clauses(),
                             [&](const Clause& clause) {
                               const Term& term = clause.terms[0];
                               if (term.field->name == "form") return clause.Holds(special.c);
                               const bool bounds = IsLowerBound(term) && term.ranges[0].low > kSmallLength &&
                                                   !term.field->Is(Field::kDerived);
                               return !bounds || 2 * term.field->get(special.c) >= term.ranges[0].low;
                             }) &&
         (!general.features.empty() || region.Contains(special.c));
}

void NameFinding(Finding& finding) {
  // What a fitting failure needs is an accident of where the search met it.
  const std::set<std::string> names = finding.fits.empty() ? Essence(finding) : Stems(finding.fits.front());
  const std::string name = fmt::format("{}\n{}\n{}", finding.kernel, Name(finding.kind), fmt::join(names, "\n"));
  finding.id = fmt::format("{:08x}", HashBytes(name.data(), name.size()) >> 32);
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
    const int64_t count = finding.count + other->count;
    if (!ours || (theirs && !better)) finding = *other;
    finding.count = count;
    other = findings.erase(other);
  }
  findings.push_back(std::move(finding));
}

}  // namespace attnfuzz
