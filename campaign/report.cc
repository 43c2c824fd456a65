#include "campaign/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/hex.hpp>
#include <nlohmann/json.hpp>

#include "base/words.h"
#include "cases/recipe/case_text.h"
#include "triage/causes.h"

namespace attnfuzz {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(EntryInfo, kernel, commit_id, repo, subject, device, threads, allow, versions,
                                   settings, code)

void to_json(json& object, const Combinations& combinations) { object = boost::algorithm::hex(combinations.Bits()); }

void from_json(const json& object, Combinations& combinations) {
  combinations = Combinations(boost::algorithm::unhex(object.get<std::string>()));
}

void to_json(json& object, const Covered& covered) {
  object = {covered.counts, covered.largest, covered.adds_up, covered.invariants};
  if (covered.coverage) object.insert(object.end(), {covered.coverage->met, covered.coverage->ruled_out});
}

void from_json(const json& object, Covered& covered) {
  covered = {.counts = object.at(0),
             .largest = object.at(1),
             .invariants = object.at(3).get<PairTallies>(),
             .adds_up = object.at(2)};
  if (object.size() > 4) covered.coverage = {object[4].get<Combinations>(), object[5].get<Combinations>()};
}

void to_json(json& object, const Finding& finding) {
  object = {FindingBody(finding), finding.count};
  if (finding.known) object.push_back(*finding.known);
}

void from_json(const json& object, Finding& finding) {
  finding = ParseFindingBody(object.at(0));
  finding.count = object.at(1);
  if (object.size() > 2) finding.known = object[2].get<std::string>();
}

void to_json(json& object, const Refusal& refusal) {
  object = {refusal.message, refusal.count, CaseLine(refusal.example)};
}

void from_json(const json& object, Refusal& refusal) {
  refusal = {object.at(0), object.at(1), ParseCase(object.at(2).get<std::string>())};
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(KernelReport, entry, notes, never_drawn, never_varied, backward, covered, findings,
                                   fixed, refusals, learned, rejected, unjudged, max_row_ratio, sampled,
                                   first_failure_seconds, first_failure_case)

void KernelReport::Add(const KernelReport& other) {
  const auto add_new = [](std::vector<std::string>& ours, const std::vector<std::string>& theirs) {
    std::ranges::copy_if(theirs, std::back_inserter(ours),
                         [&](const std::string& text) { return std::ranges::count(ours, text) == 0; });
  };
  add_new(notes, other.notes);
  add_new(fixed, other.fixed);
  never_drawn.insert(other.never_drawn.begin(), other.never_drawn.end());
  for (const auto& [field, words] : other.covered.counts) {
    for (const auto& [word, count] : words) covered.counts[field][word] += count;
  }
  for (const auto& [field, size] : other.covered.largest)
    covered.largest[field] = std::max(covered.largest[field], size);
  if (covered.coverage && other.covered.coverage) {
    covered.coverage->met |= other.covered.coverage->met;
    covered.coverage->ruled_out |= other.covered.coverage->ruled_out;
  } else if (!covered.coverage) {
    covered.coverage = other.covered.coverage;
  }
  for (const Finding& finding : other.findings) JoinFinding(findings, finding);
  for (const Refusal& refusal : other.refusals) {
    const auto same =
        std::ranges::find(refusals, Signature(refusal.message), [](const Refusal& r) { return Signature(r.message); });
    same == refusals.end() ? refusals.push_back(refusal) : void(same->count += refusal.count);
  }
  const auto both = [&](const std::string& ours, const std::string& theirs) {
    std::vector<std::string> clauses = Split(ours, " ");
    add_new(clauses, Split(theirs, " "));
    return Join(clauses, " ");
  };
  learned = both(learned, other.learned);
  passes_only = passes_only && other.passes_only ? std::optional(both(*passes_only, *other.passes_only)) : std::nullopt;
  std::erase_if(never_varied, [&](const std::string& param) {
    return !other.covered.counts.empty() && std::ranges::count(other.never_varied, param) == 0;
  });
  rejected += other.rejected;
  unjudged += other.unjudged;
  max_row_ratio = std::max(max_row_ratio, other.max_row_ratio);
  sampled += other.sampled;
  covered.invariants.Add(other.covered.invariants);
  if (other.first_failure_case >= 0 &&
      (first_failure_case < 0 || other.first_failure_seconds < first_failure_seconds)) {
    first_failure_seconds = other.first_failure_seconds;
    first_failure_case = other.first_failure_case;
  }
}

// Beside refusals and undecided cases, it takes more than rejecting invalid calls or failing in a corner.
bool KernelReport::Decided() const {
  const int64_t passed = totals.Count(Verdict::kPass), decided = passed + totals.Failed();
  return passed > rejected || !std::ranges::all_of(findings, &Finding::corner) ||
         (decided > 0 && decided == totals.Cases());
}

std::optional<std::string> KernelReport::Gap(Invariants asked) const {
  if (totals.Failed() > 0 && findings.empty())
    return fmt::format("{} failed a case, but its job ended before it saved the finding", entry.kernel);
  std::vector<std::string> reasons;
  for (const Invariant& invariant : kInvariants) {
    if (!asked[invariant.id]) continue;
    if (covered.invariants[invariant.id].pairs > 0) return std::nullopt;
    reasons.push_back(fmt::format("{} needs a case that does not fail, with {}", invariant.name, invariant.takes));
  }
  if (reasons.empty()) return std::nullopt;
  return fmt::format("no pair of calls tested --invariant on {}: {}", entry.kernel, Join(reasons, "; "));
}

std::string EncodeReports(const std::vector<KernelReport>& reports) {
  json array = reports;
  for (size_t n = 0; n < reports.size(); ++n) {
    if (reports[n].passes_only) array[n]["passes_only"] = *reports[n].passes_only;
  }
  return DumpJson(array);
}

std::vector<KernelReport> DecodeReports(std::string_view text) {
  std::vector<KernelReport> reports;
  for (const json& object : json::parse(text)) {
    reports.push_back(object.get<KernelReport>());
    if (object.contains("passes_only")) reports.back().passes_only = object["passes_only"].get<std::string>();
  }
  return reports;
}

json CoveredJson(const Covered& covered) {
  json object = {{"counts", covered.counts}, {"largest", covered.largest}};
  const bool has_promise = std::ranges::any_of(covered.invariants, &PairTally::promised);
  if (covered.coverage || has_promise) object["invariants"] = covered.invariants;
  if (!covered.coverage) return object;
  const auto share = [](Coverage::Share of) { return json{{"met", of.met}, {"possible", of.possible}}; };
  std::vector<std::string> missing;
  for (const ClassSet& classes : covered.coverage->Missing(kListedMissing)) missing.push_back(ClassesText(classes));
  object["combinations"] = {{"pairs", share(covered.coverage->Pairs())},
                            {"triples", share(covered.coverage->Triples())},
                            {"missing", missing},
                            {"with_earlier_runs", covered.adds_up},
                            {"rising", covered.is_rising && !missing.empty()}};
  return object;
}

std::string CombinationsKey(const EntryInfo& entry) {
  const std::string text = DumpJson(json{entry.commit_id, entry.code, entry.device, entry.allow, entry.versions});
  return IdText(HashBytes(text.data(), text.size(), Combinations::Version()));
}

}  // namespace attnfuzz
