#include "triage/regions.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "base/words.h"
#include "cases/recipe/restate.h"
#include "search/generator.h"
#include "triage/needs.h"

namespace attnfuzz {
namespace {

bool IsListOfWords(const Term& term) { return !term.field->words.empty() && !term.negated; }

// A clause for all that `clause` admits and for `values` of its field too. Empty if it cannot be written.
std::string Admitting(const Clause& clause, const std::vector<Term::Range>& values) {
  const Term& term = clause.terms[0];
  const Field& field = *term.field;
  if (IsLowerBound(term) && !field.Is(Field::kReal))
    return fmt::format("{}>={}", field.name, field.Text(std::min(term.ranges[0].low, values[0].low)));
  if (!IsListOfWords(term)) return "";
  std::vector<std::string> words;
  for (size_t word = 0; word < field.words.size(); ++word) {
    const auto is_word = [&](Term::Range range) { return range.low == static_cast<double>(word); };
    if (std::ranges::any_of(term.ranges, is_word) || std::ranges::any_of(values, is_word))
      words.push_back(field.words[word]);
  }
  return words.size() == field.words.size() ? "" : fmt::format("{}={}", field.name, fmt::join(words, ","));
}

std::string Joined(std::vector<std::string> clauses) {
  std::erase(clauses, "");
  return Join(clauses, " ");
}

// Goes by `samples` of the region, and is false without any.
bool AlwaysUses(const std::vector<Case>& samples, const Field& field) {
  return !samples.empty() && std::ranges::all_of(samples, [&](const Case& c) { return field.AppliesTo(c); });
}

std::string Opposite(const Domain& region, double least_size, const std::vector<Case>& samples = {}) {
  std::vector<std::string> terms;
  for (const Clause& clause : region.clauses()) {
    const Term& term = clause.terms[0];
    const bool counts = term.field->name == "batch" || term.field->name == "q_heads";
    const bool is_size = term.field->Is(Field::kPlain) || term.field->when.holds != nullptr;
    if (IsLowerBound(term) && is_size && !counts && term.ranges[0].low <= least_size) continue;
    // A term about a field that a case does not use holds, and so would its opposite.
    const bool may_be_unused = term.field->when.holds != nullptr && !AlwaysUses(samples, *term.field);
    if (may_be_unused && region.clauses().size() > 1 && term.field->name != "mask") continue;
    std::string text = clause.text;
    const size_t at = text.find_first_of("=!<>"), length = text.find_first_not_of("=!<>", at) - at;
    static const std::map<std::string, std::string> kOpposites = {{"=", "!="}, {"==", "!="}, {"!=", "="}, {">=", "<"},
                                                                  {"<=", ">"}, {">", "<="},  {"<", ">="}};
    terms.push_back(text.replace(at, length, kOpposites.at(text.substr(at, length))));
  }
  return Join(terms, "|");
}

}  // namespace

bool IsLowerBound(const Term& term) {
  return term.other == nullptr && term.modulus == 0 && !term.negated && std::isinf(term.ranges[0].high);
}

std::vector<Case> Views(const Case& c, const Domain& native) {
  constexpr int64_t kMaxSequences = 8;
  std::vector<Case> views = {c};
  if (!native.Contains(c)) views.push_back(Restate(c, native).value_or(c));
  for (int64_t b = 0; (!c.q_lens.empty() || !c.kv_lens.empty()) && b < std::min(c.batch, kMaxSequences); ++b) {
    Case& sequence = views.emplace_back(c);
    if (!c.q_lens.empty()) sequence.q_len = c.q_lens[b];
    if (!c.kv_lens.empty()) sequence.kv_len = c.kv_lens[b];
  }
  for (Case step = c; !step.steps.empty(); views.push_back(step)) {
    step.kv_len -= std::exchange(step.q_len, step.steps.back());
    step.steps.pop_back();
  }
  return views;
}

bool HoldsAny(const Domain& region, const std::vector<Case>& views) {
  return std::ranges::any_of(views, [&](const Case& view) { return region.Holds(view); });
}

std::string RegionAround(const Case& c) {
  std::vector<std::string> clauses;
  for (const Field& field : Fields()) {
    const bool is_size =
        field.Is(Field::kPlain) && field.words.empty() && !field.Is(Field::kReal) && field.name != "seed";
    const bool is_option = !field.words.empty() && (field.Is(Field::kOptIn) || field.Is(Field::kPlain));
    if ((is_size || is_option) && field.AppliesTo(c) && !field.IsDefault(c))
      clauses.push_back(fmt::format("{}{}={}", field.name, is_size ? ">" : "", field.Text(field.get(c))));
    if (field.Is(Field::kOptIn) && !field.Is(Field::kChoice) && !field.Is(Field::kPlain) && !field.IsDefault(c))
      clauses.push_back(field.DefaultClause("!="));
  }
  return Joined(clauses);
}

std::string Widened(const Domain& region, const Case& c) {
  std::vector<std::string> clauses;
  for (const Clause& clause : region.clauses()) {
    const double value = clause.terms[0].field->get(c);
    clauses.push_back(clause.Holds(c) ? clause.text : Admitting(clause, {{value, value}}));
  }
  return Joined(clauses);
}

std::string Widened(const Domain& region, const Domain& other) {
  std::vector<std::string> clauses;
  for (const Clause& clause : region.clauses()) {
    const Term& term = clause.terms[0];
    std::string& widened = clauses.emplace_back();
    for (const Clause& theirs : other.clauses()) {
      const Term& their = theirs.terms[0];
      const bool alike = (IsLowerBound(term) && IsLowerBound(their)) || (IsListOfWords(term) && IsListOfWords(their));
      if (theirs.text == clause.text) {
        widened = clause.text;
      } else if (their.field == term.field && alike && widened.empty()) {
        widened = Admitting(clause, their.ranges);
      }
    }
  }
  return Joined(clauses);
}

std::string Outside(const Domain& region) { return Opposite(region, kSmallLength); }

std::string LeavingOut(const Domain& region, Form form) {
  constexpr int kSamples = 32;
  const Generator generator(region & Domain::Parse("form=" + GetField("form").Text(static_cast<double>(form))));
  Random random(0);
  std::vector<Case> samples;
  for (int n = 0; n < kSamples; ++n) {
    if (const std::optional<Case> c = generator.Draw(random, 1e6)) samples.push_back(*c);
  }
  const std::string clause = Opposite(region, kSmallLength, samples);
  return clause.empty() ? Opposite(region, 1, samples) : clause;
}

}  // namespace attnfuzz
