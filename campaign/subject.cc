#include "campaign/subject.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cases/recipe/restate.h"
#include "cases/values/patterns.h"
#include "harness/answer.h"
#include "harness/entry.h"
#include "harness/git.h"
#include "harness/interrupt.h"
#include "search/draws.h"
#include "triage/needs.h"
#include "triage/rerunner.h"

namespace attnfuzz {
namespace {

constexpr double kAuditEffort = 0.02, kRetryRefusedChance = 0.02, kRefusalEffort = 2e10;
constexpr size_t kKeptPassed = 64, kKeptNotPassed = 2048, kMaxGenerators = 256;
constexpr double kSlowShare = 0.25;  // A call that returns after this share of a hang's time is only slow.
constexpr double kSlowRefusalSeconds = 1;
constexpr double kHuntSeconds = 5;  // For a second hang, on the case of the first.

void Keep(std::deque<Case>& cases, const Case& c, size_t limit) {
  cases.push_back(c);
  if (cases.size() > limit) cases.pop_front();
}

// What to say of a backward pass that a search leaves out, if the kernel has one or one was asked for.
std::string UntestedBackward(const Kernel& kernel) {
  const Descriptor& descriptor = kernel.descriptor();
  const Field& field = GetField("backward");
  const bool has_one = !descriptor.backward.empty() || descriptor.tests_backward;
  if (kernel.Searchable().Allows(field, 1) || (!has_one && !kernel.TestsBackward())) return "";
  const std::string why = kernel.settings().backward == false        ? "--no-backward"
                          : !kernel.settings().only.Allows(field, 1) ? "--only"
                          : descriptor.domain.Allows(field, 1)       ? "--backward tests it"
                          : !descriptor.no_gradients.empty()         ? descriptor.no_gradients
                                                                     : "it has no entry point for one";
  return fmt::format("the backward pass{}{} ({})", descriptor.backward.empty() ? "" : " of ", descriptor.backward, why);
}

// Whether any of the domain's forms has the field.
bool MayApply(const Field& field, const Domain& domain) {
  const Field& form = GetField("form");
  Case c{.options = {.window_left = 0}};
  const Field& encoding = GetField("kv_dtype");
  for (double word = encoding.max; word > 0; --word)
    if (domain.Allows(encoding, word)) encoding.set(c, word);
  for (double word = 0; word <= form.max; ++word) {
    form.set(c, word);
    if (domain.Allows(form, word) && field.AppliesTo(c)) return true;
  }
  return false;
}

}  // namespace

Subject::Subject(const Settings& settings, TriageOptions options, std::atomic<int64_t>& stalls,
                 std::function<bool()> is_late)
    : kernel_(settings),
      stalls_(stalls),
      report_{.entry = EntryOf(kernel_), .notes = kernel_.descriptor().notes, .backward = UntestedBackward(kernel_)},
      is_late_(std::move(is_late)),
      triage_(kernel_, report_.entry.code, std::move(options)),
      refusals_(
          [this](const Case& c) -> std::optional<bool> {
            if (!kernel_.descriptor().domain.Contains(c) || is_late_()) return std::nullopt;
            return Trial(c).Run(kernel_).value().verdict == Verdict::kRefused;
          },
          kernel_.descriptor().example),
      searchable_(kernel_.Searchable()) {
  for (const std::string& refusal : GitRefusals()) Note(refusal);
  for (size_t id = 0; id < kInvariantCount; ++id) report_.covered.invariants[id].promised = kernel_.invariants()[id];
  for (const Field& field : Fields()) counts_.emplace_back(std::max<size_t>(field.words.size(), 1));
}

void Subject::CheckSearchable(Random& random) {
  const Domain &native = kernel_.descriptor().domain, &only = kernel_.settings().only;
  const auto takes_some = [&](const Domain& domain) {
    const Generator generator(domain, kernel_.settings().params);
    for (int attempt = 0; attempt < 8; ++attempt) {
      const std::optional<Case> c = generator.Draw(random, 1e6);
      if (c && Restate(*c, native)) return true;
    }
    return false;
  };
  if (takes_some(searchable_)) return;
  if (!Generator(only).Draw(random, 1e6))
    throw InputError(
        "no case satisfies --only '{}' within this machine's memory and a search's limit of 2^36 multiply-adds",
        only.Text());
  // --only may ask for what reaches the kernel only when restated.
  std::vector<std::string_view> restatable;
  for (const Clause& clause : only.clauses()) {
    for (const std::string_view name : {"causal", "window", "form", "layout"})
      if (clause.terms[0].field->name == name) restatable.push_back(name);
  }
  searchable_ = kernel_.Searchable().Without(restatable) & only;
  if (takes_some(searchable_)) return;
  std::string reason = native.Text();
  for (const Clause& clause : native.clauses()) {
    if (!Generator(Domain::Parse(clause.text) & only).Draw(random, 1e6)) reason = clause.text;
  }
  throw InputError("{} takes no case within --only '{}': it needs {}", kernel_.name(), only.Text(), reason);
}

const Generator& Subject::NextGenerator(Random& random) {
  std::string clauses = Pairing::Steering(report_.covered.invariants, random) + " " + triage_.Steering();
  if (!random.Chance(kRetryRefusedChance)) clauses += refusals_.learned().Text();
  if (generators_.size() > kMaxGenerators) generators_.clear();
  auto found = generators_.find(clauses);
  if (found == generators_.end()) {
    Generator generator(searchable_ & Domain::Parse(clauses), kernel_.settings().params);
    if (!generator.Draw(random, 1e6))
      generator = Generator(searchable_ & refusals_.learned(), kernel_.settings().params);
    if (!generator.Draw(random, 1e6)) generator = Generator(searchable_, kernel_.settings().params);
    found = generators_.emplace(clauses, std::move(generator)).first;
  }
  return found->second;
}

bool Subject::Wants(Trial& trial) const {
  const Case& c = trial.c();
  return !kernel_.compiles() && (!c.backward || kernel_.TestsBackward()) && !trial.Objection(kernel_) &&
         refusals_.learned().Contains(c) && !triage_.Avoids(c) && std::ranges::all_of(c.params, [&](const auto& param) {
           return kernel_.settings().params.contains(param.first);
         });
}

void Subject::Inherit(const std::map<std::string, std::string>& inherited) {
  const auto found = inherited.find(CombinationsKey(report_.entry));
  if (found != inherited.end()) coverage_.met = Combinations(found->second);
  report_.covered.adds_up = found != inherited.end();
}

const Generator& Subject::Reachable() {
  if (const std::string learned = refusals_.learned().Text(); !reachable_ || learned != ruled_out_by_) {
    reachable_.emplace(searchable_ & refusals_.learned() & Domain::Parse("no-corners"), kernel_.settings().params);
    ruled_out_by_ = learned;
    coverage_.RuleOut(reachable_->domain());
  }
  return *reachable_;
}

std::optional<Case> Subject::AimAtMissing(Random& random, double max_work) {
  if (!coverage_.IsWorthAiming()) return std::nullopt;
  const Generator& generator = Reachable();
  std::optional<Case> c = coverage_.Aim(generator.domain(), random, max_work);
  if (!c || triage_.Avoids(*c)) return std::nullopt;
  DrawRevealingValues(*c, random);
  return generator.Complete(std::move(*c), random);
}

void Subject::CountCovered(const Case& c, const Result& result) {
  // A corner may hide whatever else the case has.
  if (result.verdict != Verdict::kUndecided && !IsCorner(c, result.max_score)) coverage_.met.AddAll(ClassesOf(c));
  for (const auto& [name, values] : kernel_.settings().params)
    param_values_[name].insert(c.params.contains(name) ? c.params.at(name) : values.front());
  const auto fields = Fields();
  for (size_t n = 0; n < fields.size(); ++n) {
    if (!fields[n].Is(Field::kOptIn) && !fields[n].Is(Field::kPlain)) continue;
    const double value = fields[n].get(c);
    if (!fields[n].words.empty()) {
      ++counts_[n][static_cast<size_t>(value)];
    } else if (!fields[n].Is(Field::kReal)) {
      counts_[n][0] = std::max(counts_[n][0], static_cast<int64_t>(value));
    }
  }
}

void Subject::ShrinkRefusal(Refusal& refusal, const Result& result) {
  const KnownFindings none;
  const double end = Now() + (pace_.IsSlow() ? kSlowRefusalSeconds : kInfinity);
  Rerunner rerunner(kernel_, none, {}, result, kRefusalEffort, [&] { return is_late_() || Now() > end; });
  const auto allowed = [&](const Case& c) { return !Trial(c).Objection(kernel_); };
  refusal.example = Minimize(refusal.example, rerunner.Problem(allowed, 1)).c;
}

// A doubtful failure stands if a fresh worker repeats it. One hang that does not may be the machine's stall, but the
// second of a run is the kernel's.
Result Subject::Settle(Trial& trial, Invariants invariants, Result first) {
  if (!IsDoubtful(first) || triage_.Knows(trial, first)) return first;
  Result again = trial.Run(kernel_, {.patience = Patience::kLong}, invariants).value();
  if (again.verdict == first.verdict) return again;
  if (first.verdict == Verdict::kHang && again.waited < kSlowShare * first.waited) {
    const bool is_second = stalls_++ > 0;
    first.reruns = 1;
    for (const double end = Now() + kHuntSeconds;
         !is_second && first.recurred == 0 && first.reruns < kFlakyTries && Now() < end; ++first.reruns)
      first.recurred += trial.Run(kernel_).value().verdict == Verdict::kHang;
    if (is_second || first.recurred > 0) return first;
  }
  Note(fmt::format("a {} did not recur in a fresh worker, and by itself is no finding", Name(first.verdict)));
  return again;
}

Invariants Subject::InvariantsFor(const Case& c) const {
  const Invariants chosen = pairing_.Choose(c, kernel_, effort_);
  // What a corner shows would say nothing of ordinary calls.
  return chosen.none() || IsCorner(c, ScoreBound(c)) ? Invariants() : chosen;
}

Result Subject::Run(Trial& trial, Invariants invariants, Random& random, bool searching, double cutoff) {
  const double overhead = kernel_.overhead();
  Result result = Settle(trial, invariants, trial.Run(kernel_, {.cutoff = cutoff}, invariants).value());
  const double effort = trial.work() + kernel_.overhead() - overhead + (result.pairs ? result.pairs->work : 0);
  pairing_.Spend(trial.c(), result, effort);
  if (result.pairs) report_.covered.invariants.Add(result.pairs->tallies);
  effort_ += effort;
  triage_.Remember(trial.c(), effort);
  report_.sampled += result.sampled;
  if (result.verdict == Verdict::kPass) {
    report_.rejected += result.outputs.empty();
    report_.max_row_ratio = std::max(report_.max_row_ratio, result.figures.row_ratio);
  }
  if (kernel_.compiles() && !kernel_.descriptor().compiles)
    Note("it compiles for each new shape, so shapes are reused");

  if (result.verdict == Verdict::kRefused) {
    const bool tells = searching && !(result.no_room && kernel_.gpu_memory().IsFull());  // Or any case would be.
    Refusal* group = refusals_.Refused(trial.c(), result.message, tells);
    if (group != nullptr && tells && !result.no_room) ShrinkRefusal(*group, result);
  } else {
    CountCovered(trial.c(), result);
    if (!result.outputs.empty()) refusals_.Accepted(trial.c());
    audit_credit_ += kAuditEffort * effort;
    trial.Audit(kernel_, random, audit_credit_);
  }
  if (result.verdict >= Verdict::kRefused) Keep(not_passed_, result.CaseOf(trial.c()), kKeptNotPassed);
  if (result.verdict == Verdict::kPass && (passed_.size() < kKeptPassed || random.Chance(0.05)))
    Keep(passed_, trial.c(), kKeptPassed);
  return result;
}

void Subject::Note(const std::string& note) {
  if (std::ranges::count(report_.notes, note) == 0) report_.notes.push_back(note);
}

void Subject::MarkFailure(double seconds, int64_t drawn) {
  if (report_.first_failure_case < 0) {
    report_.first_failure_seconds = seconds;
    report_.first_failure_case = drawn;
  }
}

std::optional<std::string> Subject::PassesOnly() const {
  Domain only = refusals_.learned();
  std::string text = only.Text();
  const auto contains = [&](const Case& c) { return only.Contains(c); };
  const auto add_if_it_helps = [&](const std::string& clause) {
    const Domain more = Domain::Parse(clause);
    if (std::ranges::none_of(not_passed_, [&](const Case& c) { return only.Contains(c) && !more.Contains(c); })) return;
    only = only & more;
    text += (text.empty() ? "" : " ") + clause;
  };
  if (std::ranges::any_of(triage_.Findings(), &Finding::corner)) add_if_it_helps("no-corners");
  for (const std::string& clause : triage_.Exclusions()) add_if_it_helps(clause);
  add_if_it_helps("no-corners");
  if (std::ranges::any_of(not_passed_, contains) || std::ranges::none_of(passed_, contains)) return std::nullopt;
  return text;
}

std::map<std::string, std::string> Subject::NeverDrawn() const {
  std::map<std::string, std::string> reasons;
  const auto& unused = kernel_.descriptor().unused;
  for (const Field& field : Fields()) {
    const bool is_left_out = std::ranges::count(searchable_.clauses(), field.DefaultClause(), &Clause::text) > 0;
    if (!field.Is(Field::kReported) || (field.words.empty() && !is_left_out) || !MayApply(field, searchable_)) continue;
    const std::string option = field.Feature();
    const bool has_off = field.name != "dtype" && field.name != "form";  // Its first value means that it is not used.
    const std::string undeclared = unused.contains(option) ? unused.at(option) : "not in its domain";
    std::map<std::string, std::vector<std::string>> words;  // By reason.
    for (size_t n = has_off ? 1 : 0; n < std::max<size_t>(field.words.size(), 2); ++n) {
      const auto value = static_cast<double>(n);
      const std::string reason = !kernel_.settings().only.Allows(field, value) ? "--only"
                                 : !searchable_.Allows(field, value)           ? undeclared
                                 : !refusals_.learned().Allows(field, value)   ? "refused"
                                                                               : "";
      if (!reason.empty()) words[reason].push_back(field.Text(value));
    }
    for (const auto& [reason, left_out] : words) {
      const bool all = field.words.size() <= left_out.size() + 1 && has_off;
      reasons[all ? option : fmt::format("{}={}", option, fmt::join(left_out, ","))] = reason;
    }
  }
  return reasons;
}

std::vector<std::string> Subject::NeverVaried() const {
  std::vector<std::string> params = kernel_.descriptor().unvaried;
  for (const auto& [name, values] : param_values_) {
    if (values.size() == 1) params.push_back(fmt::format("{}={}", name, *values.begin()));
  }
  return params;
}

KernelReport Subject::Report(bool searching) {
  KernelReport report = report_;
  if (searching && effort_ > 0) {
    coverage_.CheckSimplest(Reachable().domain());
    report.covered.coverage = {coverage_.met, coverage_.ruled_out};
  }
  report.findings = triage_.Findings();
  report.never_varied = NeverVaried();
  report.unjudged = kernel_.unjudged();
  report.refusals = refusals_.Groups();
  report.learned = refusals_.learned().Text();
  if (const std::string failure = CudaOracleFailure(kernel_); !failure.empty())
    report.notes.push_back("the CPU judges its large cases too, since the CUDA oracle failed: " + failure);
  if (!searching) report.backward.clear();
  if (searching) {
    report.never_drawn = NeverDrawn();
    report.passes_only = not_passed_.empty() ? "" : PassesOnly();
  }
  const auto fields = Fields();
  for (size_t n = 0; n < fields.size(); ++n) {
    const Field& field = fields[n];
    if (field.words.empty() && field.Is(Field::kPlain) && !field.Is(Field::kReal) && field.name != "seed") {
      report.covered.largest[field.name] = counts_[n][0];
    }
    for (size_t word = 0; word < field.words.size(); ++word) {
      if (counts_[n][word] > 0) report.covered.counts[field.name][field.words[word]] = counts_[n][word];
    }
  }
  return report;
}

}  // namespace attnfuzz
