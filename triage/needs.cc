#include "triage/needs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/words.h"
#include "cases/recipe/fields.h"

namespace attnfuzz {
namespace {

// Scores up to the first only give a fault room to show: needles stay below it.
constexpr double kLoudScore = 48, kCornerScore = 1e4;
constexpr double kMaxGrowth = 100;  // Of a neighbour's Work: equal lengths square that of a long row.

std::string FeatureOf(const Field& field, const Case& c) {
  const std::string word = field.Text(field.get(c));
  if (word.starts_with("far")) return "far";
  return field.name == "form" || field.name == "invalid" ? field.name + "=" + word : field.Feature();
}

std::string Phrase(const Field& field, const std::vector<std::string>& values) {
  if (!field.phrase.empty()) return std::string(field.phrase);
  if (values.size() > 4 && values.size() + 1 == field.words.size())
    return fmt::format("any {} but {}", field.name, field.words.front());
  return fmt::format("{} {}", field.name, fmt::join(values, " or "));
}

std::vector<Case> Reseeded(const Case& c) {
  std::vector<Case> cases(4, c);
  for (int64_t step = 0; Case & other : cases) {
    other.seed += ++step;
    other.recording = 0;
  }
  return cases;
}

class Analysis {
 public:
  Analysis(const Case& c, bool minimal, const ShrinkProblem& problem) : case_(c), minimal_(minimal), problem_(problem) {
    is_steady_ = std::ranges::all_of(Reseeded(c), [&](const Case& other) { return Fails(other, false) == true; });
  }

  void Choices(bool in_gradient) {
    for (const Field& field : Fields()) {
      if (!field.Is(Field::kChoice) || field.Is(Field::kPattern) || field.IsDefault(case_)) continue;
      if (field.name == "packed_mask") continue;      // The form and the mask say it.
      if (field.name == "backward" && in_gradient) {  // So does the output.
        clauses.emplace_back("backward=yes");
        continue;
      }
      Case without = case_;
      field.set(without, field.Default(without));
      Normalize(without);
      if (field.name == "grouped") {
        without = case_;
        without.kv_heads = without.q_heads;
      }
      if (field.name == "window" && problem_.allowed(without)) {
        Window(without);
      } else if (problem_.allowed(without) || HasAlternative(field)) {
        Word(field, without);
      }
    }
    for (const auto& [name, choices] : problem_.params) {
      const auto value = case_.params.find(name);
      if (value == case_.params.end() || value->second == choices.front()) continue;
      Case without = case_;
      without.params[name] = choices.front();
      Need(without, "param " + name, fmt::format("{}={}", name, value->second), "");
    }
  }

  void Values(double max_score) {
    const auto reset = [&](std::string_view name) {
      Case without = case_;
      GetField(name).set(without, GetField(name).Default(without));
      return without;
    };
    if (case_.options.scale && *case_.options.scale <= 0) {
      Case other = case_, positive = case_;
      other.options.scale = *case_.options.scale == 0 ? -1 : 0;
      positive.options.scale = 1;
      const char* phrase = Fails(other, true) == true  ? "a scale of zero or less"
                           : *case_.options.scale == 0 ? "a scale of zero"
                                                       : "a negative scale";
      Need(problem_.allowed(positive) ? positive : reset("scale"), "scale<=0", phrase, "scale<=0");
    }
    for (const auto& [field, value] : OptionsInUse(case_.options)) {
      if (!field->IsNumericOption() || (field->name == "scale" && value <= 0) || !problem_.allowed(reset(field->name)))
        continue;
      Need(reset(field->name), field->Feature(), Phrase(*field, {field->Text(value)}), field->DefaultClause("!="));
    }
    for (const char* name : {"spare_keys", "spare_seqlen"}) {
      const Field& field = GetField(name);
      if (!field.IsDefault(case_)) Need(reset(name), name, std::string(field.phrase), field.DefaultClause("!="));
    }
    if (max_score > kLoudScore) {
      const auto bound = static_cast<int64_t>(std::min(
          max_score > kCornerScore ? std::max(kCornerScore, max_score / 4) : std::max(kLoudScore, max_score / 4),
          1e15));
      Add("large scores", minimal_ ? fmt::format("scores as large as {:.3g}", max_score) : "",
          fmt::format("score_bound>={}", bound));
    }
    const std::string gain = fmt::format("V times 2^{}", case_.value_gain);
    if (case_.value_gain > 0) Need(reset("value_gain"), "large values", gain, "value_gain>0");
    if (case_.value_gain < 0) Need(reset("value_gain"), "tiny values", gain, "value_gain<0");

    const std::string dout_gain = fmt::format("dout times 2^{}", case_.dout_gain);
    if (case_.dout_gain > 0) Need(reset("dout_gain"), "large dout", dout_gain, "dout_gain>0");
    if (case_.dout_gain < 0) Need(reset("dout_gain"), "tiny dout", dout_gain, "dout_gain<0");

    static const std::map<Scores, const char*> kPhrases = {{Scores::kNeedleFirst, "a dominant first key"},
                                                           {Scores::kNeedleLast, "a dominant last key"},
                                                           {Scores::kNeedleAt, "a dominant key"}};
    for (const char* name : {"scores", "values", "mask_pattern", "codes", "dout"}) {
      const Field& field = GetField(name);
      if (field.IsDefault(case_) || (field.name == "dout" && case_.storage.dout_expand)) continue;
      const bool has_phrase = field.name == "scores" && kPhrases.contains(case_.scores);
      Need(reset(name), "", has_phrase ? kPhrases.at(case_.scores) : Phrase(field, {field.Text(field.get(case_))}), "");
    }
  }

  void Sizes() {
    // A failure that comes and goes with the values says nothing by passing at the next size.
    for (const char* name :
         {"batch", "q_heads", "q_len", "kv_len", "head_dim", "v_dim", "page_size", "block_q", "block_k", "top_k"}) {
      const Field& field = GetField(name);
      const auto size = static_cast<int64_t>(field.get(case_));
      if (!field.AppliesTo(case_) || size == 0 || (field.name == "v_dim" && case_.v_dim < 0)) continue;
      const bool tiled = field.name.ends_with("_len") || field.name.ends_with("_dim");
      Size(field, size, tiled && is_steady_);
    }
    if (is_steady_ && std::ranges::none_of(features, IsNarrowFeature)) OrderOfLengths();
  }

  // It is no part of what a call means, so only bits depend on how large it is.
  void Capacity() {
    if (case_.storage.capacity > case_.kv_len) Size(GetField("capacity"), case_.storage.capacity, false);
  }

  std::set<std::string> features;
  std::vector<std::string> phrases, clauses;

 private:
  void Add(const std::string& feature, std::string phrase, std::string clause) {
    if (!feature.empty()) features.insert(feature);
    if (!phrase.empty()) phrases.push_back(std::move(phrase));
    if (!clause.empty()) clauses.push_back(std::move(clause));
  }

  // Adds what the case has and `without` lacks, unless that fails all the same. If it cannot be tried, the finding is
  // still told from others by it, but nothing is claimed.
  void Need(Case without, const std::string& feature, const std::string& phrase, std::string clause) {
    Normalize(without);
    const std::optional<bool> fails = Fails(without, false);
    if (fails == true && without != case_) return;
    const bool passes = fails == false && problem_.verdict(without) == Verdict::kPass;
    const std::string claim = passes           ? phrase
                              : fails == false ? fmt::format("{} (otherwise it {})", phrase, Outcome(without))
                                               : "";
    Add(feature, claim, std::move(clause));
  }

  // What became of a neighbour that did not fail as the case does.
  std::string Outcome(const Case& c) const {
    const Verdict verdict = problem_.verdict(c);
    if (verdict == Verdict::kPass) return "passes";
    return IsFailure(verdict) ? fmt::format("fails in another way, as {}", Name(verdict))
                              : fmt::format("is {}", Name(verdict));
  }

  // " (64 and 66 pass)", for sizes that did not fail as the case does.
  std::string Outcomes(const Field& field, const std::vector<int64_t>& sizes) const {
    std::vector<std::string> outcomes;
    for (const int64_t size : sizes) outcomes.push_back(Outcome(With(field, static_cast<double>(size)).value()));
    if (sizes.size() > 1 && std::ranges::count(outcomes, "passes") == std::ssize(sizes))
      return fmt::format(" ({} pass)", fmt::join(sizes, " and "));
    for (size_t n = 0; n < sizes.size(); ++n) outcomes[n] = fmt::format("{} {}", sizes[n], outcomes[n]);
    return sizes.empty() ? "" : fmt::format(" ({})", fmt::join(outcomes, "; "));
  }

  // Empty if it cannot be tried.
  std::optional<bool> Fails(Case c, bool reveal) const {
    Normalize(c);
    if (!problem_.allowed(c) || problem_.exhausted() || Work(c) > kMaxGrowth * (Work(case_) + 1e6)) return std::nullopt;
    if (problem_.fails(c)) return true;
    const auto fails = [&](const Case& other) {
      return problem_.allowed(other) && !problem_.exhausted() && problem_.fails(other);
    };
    return reveal && std::ranges::any_of(problem_.revealing(c), fails);
  }

  std::optional<Case> With(const Field& field, double value) const {
    Case c = case_;
    for (Case& earlier : c.before) {
      if (field.get(earlier) == field.get(c)) Steer(earlier, field, value);
    }
    if (field.name == "q_heads" && c.q_heads > 0)
      c.kv_heads = std::max<int64_t>(static_cast<int64_t>(value) * c.kv_heads / c.q_heads, 1);
    field.name == "q_heads" ? field.set(c, value) : Steer(c, field, value);
    Normalize(c);
    // Where the lengths must be equal, they move together.
    if (field.name.ends_with("_len") && case_.q_len == case_.kv_len && !problem_.allowed(c)) {
      c.q_len = c.kv_len = static_cast<int64_t>(value);
      Normalize(c);
    }
    return field.get(c) == value && problem_.allowed(c) ? std::optional(c) : std::nullopt;
  }

  std::optional<bool> FailsAt(const Field& field, int64_t value, bool reveal = true) const {
    std::optional<Case> c = With(field, static_cast<double>(value));
    const std::optional<bool> fails = c ? Fails(*c, reveal) : std::nullopt;
    const int64_t more_keys = c ? c->kv_len - case_.kv_len : 0;
    if (fails != false || more_keys <= 0) return fails;
    // What counts from the last key has moved. The same may fail if it stays, or if the rest moves along.
    Case pinned = *c, moved = *c;
    if (c->scores == Scores::kNeedleLast) {
      pinned.scores = Scores::kNeedleAt;
      pinned.needle = case_.kv_len - 1;
    }
    if (c->options.window_left >= 0) pinned.options.window_left += more_keys;
    moved.mask_size += more_keys;
    moved.needle += more_keys;
    moved.block_k += more_keys;
    Normalize(moved);
    return (pinned != *c && Fails(pinned, false) == true) || (moved != *c && Fails(moved, false) == true);
  }

  // A failure that comes and goes with the values may pass under another word by chance.
  std::optional<bool> FailsOnSomeSeed(const Field& field, int64_t word) const {
    const std::optional<bool> fails = FailsAt(field, word, false);
    if (fails != false || is_steady_) return fails;
    return std::ranges::any_of(Reseeded(With(field, static_cast<double>(word)).value()),
                               [&](const Case& other) { return Fails(other, false) == true; });
  }

  // Where the domain rules out a field's default, the field is a need only if some other value is allowed.
  bool HasAlternative(const Field& field) const {
    for (double word = 0; field.words.size() > 2 && word <= field.max; ++word) {
      if (word != field.get(case_) && With(field, word)) return true;
    }
    return false;
  }

  void Word(const Field& field, const Case& without) {
    std::vector<std::string> values;
    std::optional<Case> contrast;  // Another value, under which it does not fail so.
    if (problem_.allowed(without)) contrast = without;
    for (int64_t value = 1; value <= static_cast<int64_t>(field.max); ++value) {
      const bool own = static_cast<double>(value) == field.get(case_);
      const auto fails = own ? true : FailsOnSomeSeed(field, value);
      if (fails == true) values.push_back(field.Text(static_cast<double>(value)));
      if (fails == false && !contrast) contrast = With(field, static_cast<double>(value));
    }
    const std::string clause = fmt::format("{}={}", field.name, fmt::join(values, ","));
    const bool every_offset = field.words.empty() && std::ssize(values) == static_cast<int64_t>(field.max);
    const std::string phrase = every_offset ? field.name + " above 0" : Phrase(field, values);
    if (!contrast) {
      if (field.name == "invalid" || field.name == "form") Add(FeatureOf(field, case_), phrase, clause);
      return;
    }
    // An earlier call matters only if the case is sound without it.
    if (field.name == "earlier_calls" && Fails(*contrast, false) == false && IsFailure(problem_.verdict(*contrast)))
      return;
    Need(*contrast, FeatureOf(field, case_), phrase, clause);
  }

  // The smallest window that fails may be the only one. Each wider one gets longer sequences, so that it hides as much.
  void Window(const Case& without) {
    constexpr int64_t kSteps[] = {1, 2, 3, 16};
    for (const auto side : {&Options::window_left, &Options::window_right}) {
      if (case_.options.*side < 0) continue;
      std::vector<Case> others;
      for (const int64_t step : kSteps) {
        Case wider = case_;
        wider.options.*side += step;
        wider.q_len += step;
        wider.kv_len += step;
        Normalize(wider);
        Case longer = wider;  // Or it may be the lengths that matter.
        longer.options.*side = case_.options.*side;
        Case more_keys = wider;  // Or that the first query's window hides any.
        more_keys.q_len = case_.q_len;
        if (Fails(wider, true) != false || Fails(longer, true) != true || Fails(more_keys, true) == true) break;
        others.push_back(wider);
      }
      if (others.size() < std::size(kSteps)) continue;
      const char* name = side == &Options::window_left ? "window_left" : "window_right";
      features.insert("window");
      return Add(fmt::format("{} exact", name),
                 fmt::format("{} {} ({} {})", name, case_.options.*side, case_.options.*side + 1, Outcome(others[0])),
                 fmt::format("{}={}", name, case_.options.*side));
    }
    Word(GetField("window"), without);
  }

  // Whether the next few sizes pass, and not merely because they upset the distance between the lengths.
  bool IsNarrow(const Field& field, int64_t size) const {
    for (const int64_t steps : {1, 2, 3}) {
      if (FailsAt(field, size + steps) != false) return false;
    }
    Case both = case_;
    ++both.q_len;
    ++both.kv_len;
    return !field.name.ends_with("_len") || Fails(both, true) != true;
  }

  // Without it, a fault of unequal lengths would seem to need next to nothing, and would absorb all others.
  void OrderOfLengths() {
    const auto fails_at = [&](int64_t q_len, int64_t kv_len) {
      Case c = case_;
      c.q_len = q_len;
      c.kv_len = kv_len;
      Normalize(c);
      return c.q_len == q_len && c.kv_len == kv_len && c.before.empty() ? Fails(c, true) : std::nullopt;
    };
    const int64_t q_len = case_.q_len, kv_len = case_.kv_len, longer = std::max(q_len, kv_len);
    if (std::min(q_len, kv_len) == 0) return;
    std::string relation;
    if (q_len == kv_len) {
      if (fails_at(q_len, kv_len + 1) == false && fails_at(q_len + 1, kv_len) == false) relation = "=";
    } else if (fails_at(longer, longer) == false && fails_at(longer + 1, longer + 1) == false) {
      const auto reversed = q_len < kv_len ? fails_at(longer + 1, longer) : fails_at(longer, longer + 1);
      relation = reversed == true ? "!=" : q_len < kv_len ? "<" : ">";
    }
    if (relation.empty() || fails_at(q_len + 1, kv_len + 1) != true) return;
    Add("order of lengths", fmt::format("q_len {} kv_len", relation), fmt::format("q_len{}kv_len", relation));
  }

  void Size(const Field& field, int64_t size, bool try_neighbours) {
    const std::string& name = field.name;
    const bool counts = name == "batch" || (name == "q_heads" && case_.kv_heads == case_.q_heads);
    // A size that the domain imposes is no need of the fault's.
    bool can_shrink = false;
    for (const int64_t smaller : {size - 1, size / 2, int64_t{1}})
      can_shrink |= smaller > 0 && smaller < size && With(field, static_cast<double>(smaller));
    const bool large = can_shrink && size > (counts ? 1 : kSmallLength);
    if (can_shrink) clauses.push_back(fmt::format("{}>={}", name, size));

    const std::optional<bool> fails_below = size > 1 ? FailsAt(field, size - 1, false) : std::nullopt;
    std::vector<int64_t> others = fails_below == false ? std::vector{size - 1} : std::vector<int64_t>();
    if (try_neighbours && IsNarrow(field, size)) {
      others.push_back(size + 1);
      const std::string outcomes = Outcomes(field, others);
      for (int64_t period = 4; period <= 1024; period *= 2) {
        if (FailsAt(field, size + period) != true || FailsAt(field, size + 2 * period) != true) continue;
        return Add(name + " remainder", fmt::format("{} {}, or {} more{}", name, size, period, outcomes),
                   fmt::format("{}%{}={}", name, period, size % period));
      }
      if (can_shrink) clauses.pop_back();
      return Add(name + " exact", fmt::format("{} {}{}", name, size, outcomes), fmt::format("{}={}", name, size));
    }
    if (large) {
      // The minimizer has tried the smaller sizes, if it came to its end.
      const bool bounded = fails_below == false || (minimal_ && !fails_below);
      const bool more = bounded && (FailsAt(field, size + 1) == true || FailsAt(field, 2 * size) == true);
      Add(name, bounded ? fmt::format("{} {}{}{}", name, size, more ? " or more" : "", Outcomes(field, others)) : "",
          "");
    }
    const auto next_multiple = [&](int64_t tile) { return (size / tile + 1) * tile; };
    if (!try_neighbours || FailsAt(field, next_multiple(128)) != false ||
        FailsAt(field, next_multiple(128) + 1) != true)
      return;
    for (int64_t tile = 2; tile <= 128; tile *= 2) {
      if (size % tile == 0 || FailsAt(field, next_multiple(tile)) != false ||
          FailsAt(field, next_multiple(tile) + tile) != false)
        continue;
      return Add(name + " remainder", fmt::format("{} no multiple of {}", name, tile),
                 fmt::format("{}%{}!=0", name, tile));
    }
  }

  const Case& case_;
  const bool minimal_;
  const ShrinkProblem& problem_;
  bool is_steady_;  // It fails on other seeds too.
};

}  // namespace

void FindNeeds(Finding& finding, double max_score, const ShrinkProblem& problem) {
  Analysis analysis(finding.c, finding.minimal, problem);
  analysis.Choices(finding.spoils.any());
  analysis.Sizes();
  if (finding.invariant) analysis.Capacity();
  analysis.Values(max_score);
  finding.features = {analysis.features.begin(), analysis.features.end()};
  finding.needs = Join(analysis.phrases, "; ");
  finding.region = Join(analysis.clauses, " ");
  finding.corner = IsCorner(finding.c, max_score);
}

bool IsNarrowFeature(const std::string& feature) {
  return feature.ends_with(" exact") || feature.ends_with(" remainder");
}

bool IsCorner(const Case& c, double max_score) {
  static const Domain kOrdinary = Domain::Parse("no-corners").Without({"large_scores"});
  return max_score > kCornerScore || !kOrdinary.Contains(c);
}

}  // namespace attnfuzz
