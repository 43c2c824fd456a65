#include "triage/fits.h"

#include <algorithm>
#include <bit>

#include "cases/recipe/case_text.h"
#include "oracles/sample.h"
#include "triage/needs.h"

namespace attnfuzz {
namespace {

constexpr int kMaxNames = 3, kNeighbours = 160, kCompiledShapes = 4, kSizedNeighbours = 24;
constexpr double kSearchWork = 4e9;

// The other rules are about other rows, and have findings of their own.
bool HasWrongValues(const Result& result) { return result.IsBeyondBudget() || result.verdict == Verdict::kNonfinite; }

// The sets of so many allowances that have none of `declared`.
std::vector<Allowances> SetsBeside(Allowances declared, int count) {
  std::vector<Allowances> sets;
  for (Allowances allow = 0; allow <= kEveryAllowance; ++allow) {
    if ((allow & declared) == 0 && std::popcount(allow) == count) sets.push_back(allow);
  }
  return sets;
}

// The allowances that would change no budget of this output.
Allowances Idle(const Attention& attention, const Outputs& output) {
  return (attention.dtype() == DType::kF32 ? 0 : kTf32) | (output[kLse] || attention.dout ? 0 : kRoundedSum | kLowLse) |
         (attention.options.softcap > 0 ? 0 : kFastTanh) | (attention.k_scales ? 0 : kQuantizedAllowances);
}

// The outputs that an allowance must loosen to explain a failure.
OutputSet ToLoosen(OutputSet failed) { return (failed & kEveryGradient).any() ? failed : OutputSet().set(); }

// False if the worst element of the forward pass stays beyond its budget. That takes one query, and not the whole call.
bool MayCover(const Attention& attention, const Outputs& output, const Judgement& judgement,
              const OutputAllowances& allow) {
  const Worst& worst = judgement.worst.value();
  if (IsGradient(worst.output)) return true;
  const auto [batch, head, query, channel] = worst.index;
  const int64_t group = attention.q_heads() / attention.kv_heads();
  Expected expected{.allow = allow[worst.output]};
  for (int64_t n = 0; n < group; ++n)
    expected.rows.push_back({.batch = batch, .head = head - head % group + n, .query = query});
  expected = ExpectRows(attention, std::move(expected));
  const size_t row = head % group;
  if (!expected.rows[row].decided) return true;
  if (worst.whole_row) return worst.got <= expected.rows[row].row_budget;
  return std::fabs(output[worst.output].Get(batch, head, query, channel) - worst.want) <=
         expected[worst.output].Budget(row)[channel];
}

// A reading, and how it has fared on the failing neighbours.
struct Candidate {
  // One error may be of another size by chance, and one that needs next to no rounding is smaller.
  bool IsRefuted() const { return over_budget || larger > kSizedNeighbours / 8 || 2 * smaller > sized; }

  Reading reading;
  double ratios = 0;  // Their sum: a tighter budget gives a higher one.
  bool over_budget = false;
  int sized = 0, larger = 0, smaller = 0;
};

void Try(Candidate& candidate, Trial& trial, const Kernel& kernel, const Result& seen, const Reading& base) {
  const Reading& reading = candidate.reading;
  const Result again = Rejudge(trial, kernel, seen, base | reading).result;
  candidate.over_budget |= again.IsBeyondBudget();
  candidate.ratios += std::min(again.figures.ratio, 1.0);
  if (!reading.allow || candidate.over_budget || candidate.sized == kSizedNeighbours) return;
  const ErrorSize size = SizeAgainst(trial, kernel, seen, base | Reading{0, reading.conventions}, reading.allow);
  ++candidate.sized;
  candidate.larger += size == ErrorSize::kLarger;
  candidate.smaller += size == ErrorSize::kSmaller;
}

std::vector<Reading> Candidates(Trial& trial, const Kernel& kernel, const Result& result, const Reading& base,
                                OutputSet outputs, int names) {
  std::vector<Reading> candidates, conventions = ConventionsFor(trial.c(), result);
  conventions.emplace_back();
  const Allowances declared = (kernel.rules().allow | base.allow)[result.FailedGradient().value_or(kOut)] |
                              (trial.c().options.softcap > 0 ? 0 : kFastTanh) |
                              (trial.c().IsQuantized() ? 0 : kQuantizedAllowances);
  for (const Reading& convention : conventions) {
    if ((convention.conventions & base.conventions) != 0 || convention.ConventionsSize() > names) continue;
    // No allowance excuses overflow, or a value in a row that sees nothing.
    if (!convention && !result.IsBeyondBudget()) continue;
    if (HasWrongValues(Rejudge(trial, kernel, result, base | convention | Reading{{kEveryAllowance, outputs}}).result))
      continue;
    for (const Allowances set : SetsBeside(declared, names - convention.ConventionsSize())) {
      const OutputAllowances allow(set, outputs);
      const Rejudged again = Rejudge(trial, kernel, result, base | convention | Reading{allow});
      if (HasWrongValues(again.result) || (!result.IsBeyondBudget() && again.result.verdict == result.verdict))
        continue;
      // An allowance may leave the rows undecided, and then the size of their error is the evidence.
      if (convention && !again.keeps_rows) continue;
      if (!allow || SizeAgainst(trial, kernel, result, base | convention, allow) != ErrorSize::kLarger)
        candidates.push_back(convention | Reading{allow});
    }
  }
  return candidates;
}

// A gradient sums over queries, heads or keys, and only long sums of like terms tell their rounding from that of the
// terms.
void AddLongSums(const Case& c, OutputId gradient, const Generator& generator, std::vector<Case>& cases) {
  Random random(CaseId(c));
  const std::pair<int64_t Case::*, int64_t> sizes[] = {{&Case::q_len, 2048},
                                                       {&Case::q_len, 8192},
                                                       {&Case::kv_len, 2048},
                                                       {&Case::kv_len, 8192},
                                                       {&Case::q_heads, 256 * c.kv_heads}};
  for (const auto& [size, least] : sizes) {
    if ((size == &Case::kv_len) != (gradient == kDq)) continue;
    for (const Scores scores : {Scores::kConstant, Scores::kNormal}) {
      Case longer = c;
      longer.*size = std::max(least, c.*size);
      std::tie(longer.scores, longer.dout) = std::pair(scores, Dout::kOnes);
      if (generator.domain().Project(longer, random) && Work(longer) < kSearchWork / 8) cases.push_back(longer);
    }
  }
}

// Other values in the same shape, and then in shapes a little larger. The options stay, so that other faults stay away.
std::vector<Case> Neighbours(const Case& c, std::optional<OutputId> gradient, const Generator& generator,
                             bool compiles) {
  std::vector<Case> cases = WithRevealingValues(c);
  if (gradient) AddLongSums(c, *gradient, generator, cases);
  Random random(CaseId(c));
  Case shape = c;
  for (double work = 0; cases.size() < kNeighbours && work < kSearchWork; work += Work(shape)) {
    if (cases.size() >= kNeighbours / 4 && cases.size() % (compiles ? kNeighbours / kCompiledShapes : 2) == 0) {
      shape = c;
      shape.q_len += random.LogUpTo(8) - 1;
      shape.kv_len += random.LogUpTo(24) - 1;
      if (random.Chance(0.3)) shape.kv_len = shape.q_len = std::min<int64_t>(shape.kv_len, shape.q_len + 32);
      if (c.head_dim < 8) shape.head_dim = random.OneOf<int64_t>({c.head_dim, 8, 16, 24, 32});
      if (!generator.domain().Project(shape, random)) shape = c;
    }
    std::optional<Case> next = generator.Revalue(shape, random);
    cases.push_back(next && next->nan_q == NanQuery::kNone ? *next : shape);
  }
  return cases;
}

bool HasOnlyWindow(const Case& c) { return c.UsesPositions() && c.options.causal == Causal::kNone; }

// A window on the other side alone, with lengths at which the alignment makes no difference.
std::optional<Case> WithOtherWindow(const Case& c, const Generator& generator) {
  if ((c.options.window_left >= 0) == (c.options.window_right >= 0)) return std::nullopt;
  Case other = c;
  other.options.window_align = c.options.Alignment();
  other.options.causal = Causal::kNone;
  other.options.window_left = c.options.window_left < 0 ? 1 : -1;
  other.options.window_right = c.options.window_right < 0 ? 1 : -1;
  other.q_len = other.kv_len = std::max<int64_t>(c.kv_len, 4);
  Random random(CaseId(c));
  return generator.domain().Project(other, random) && Work(other) < kSearchWork / 8 ? std::optional(other)
                                                                                    : std::nullopt;
}

// A convention holds for the whole kernel. So it is no explanation if some case that passes now would fail under it.
void DropContradicted(std::vector<Reading>& candidates, Kernel& kernel, const Case& c, const Reading& base,
                      const Generator& generator) {
  const auto has_convention = [](const Reading& reading) { return reading.conventions != 0; };
  const auto try_case = [&](const Case& other) {  // Returns whether to go on.
    Trial trial(other);
    const std::optional<Result> seen = trial.Run(kernel, {.patience = Patience::kShort});
    if (seen && seen->IsCrashOrHang()) return false;
    if (!seen || Rejudge(trial, kernel, *seen, base).result.verdict != Verdict::kPass) return true;
    std::erase_if(candidates, [&](const Reading& reading) {
      return has_convention(reading) && Rejudge(trial, kernel, *seen, base | reading).result.IsBeyondBudget();
    });
    return std::ranges::any_of(candidates, has_convention);
  };
  if (std::ranges::none_of(candidates, has_convention)) return;
  if (const std::optional<Case> other = WithOtherWindow(c, generator); other && !try_case(*other)) return;
  Random random(CaseId(c));
  for (int n = 0; n < (kernel.compiles() ? kCompiledShapes : kNeighbours); ++n) {
    const std::optional<Case> other = n % 2 == 0 ? generator.Draw(random, 1e5) : generator.Mutate(c, random, 1e5);
    if (!other || other->backward || IsCorner(*other, 0)) continue;
    // A kernel may align a causal rule one way, and a window without one the other way.
    if (HasOnlyWindow(c) ? other->options.causal != Causal::kNone : HasOnlyWindow(*other)) continue;
    if (!try_case(*other)) return;
  }
}

}  // namespace

Fits FindFits(Kernel& kernel, const Case& c, const Result& failure, std::optional<OutputId> gradient,
              const Reading& base, const Generator& generator, const std::function<bool(const Case&)>& known) {
  if (!failure.message.empty() || failure.verdict == Verdict::kNanHidden || !c.before.empty()) return {};
  Trial trial(c);
  const OutputSet judged = gradient ? OutputSet().set(*gradient) : OutputSet();
  const Result result = trial.WithGradients(failure, judged, kernel);
  for (int names = 1; names <= kMaxNames; ++names) {
    std::vector<Reading> candidates = Candidates(trial, kernel, result, base, ToLoosen(judged), names);
    DropContradicted(candidates, kernel, c, base, generator);
    std::vector<Candidate> alive;
    for (const Reading& reading : candidates) alive.push_back({reading});
    Fits fits;
    for (const Case& neighbour :
         alive.empty() ? std::vector<Case>() : Neighbours(c, gradient, generator, kernel.compiles())) {
      if (alive.empty() || !generator.domain().Contains(neighbour) || known(neighbour)) continue;
      Trial next(neighbour);
      std::optional<Result> seen = next.Run(kernel);
      if (seen && seen->IsCrashOrHang()) break;
      if (seen) seen = next.WithGradients(*seen, judged, kernel);
      if (!seen || !HasWrongValues(*seen) || seen->FailedGradient() != gradient) continue;
      for (Candidate& candidate : alive) Try(candidate, next, kernel, *seen, base);
      std::erase_if(alive, std::mem_fn(&Candidate::over_budget));
      if (!fits.over_budget && Rejudge(next, kernel, *seen, base).result.verdict == Verdict::kOverBudget)
        fits.over_budget = neighbour;
    }
    std::erase_if(alive, std::mem_fn(&Candidate::IsRefuted));
    if (alive.empty()) continue;
    std::ranges::sort(alive, {}, [](const Candidate& candidate) {
      return std::tuple(-candidate.ratios, candidate.reading.conventions, candidate.reading.allow);
    });
    for (const Candidate& candidate : alive) fits.readings.push_back(candidate.reading);
    return fits;
  }
  return {};
}

std::optional<std::vector<OutputAllowances>> FittingAllowances(Trial& trial, const Outputs& output,
                                                               const Judgement& judgement, const Criteria& criteria,
                                                               double max_work) {
  const Attention& attention = trial.calls()[0].attention;
  const OutputAllowances& declared = criteria.rules.allow;
  const OutputSet outputs = ToLoosen(judgement.failed);
  const auto size = [&](Allowances added) -> std::optional<ErrorSize> {
    if ((max_work -= RoundingWork(attention)) < 0) return std::nullopt;
    return CompareWithRounding(attention, trial.Answer(0, criteria), output, judgement, declared | added);
  };
  std::vector<OutputAllowances> sets;
  if (!IsBeyondBudget(judgement.verdict) || !MayCover(attention, output, judgement, declared | kEveryAllowance))
    return sets;
  const std::optional<ErrorSize> largest = size(kEveryAllowance);
  if (!largest) return std::nullopt;
  if (largest == ErrorSize::kLarger) return sets;
  Outputs judged = output;  // Gradients do not count against what explains the forward pass.
  for (const Output& gradient : kGradients)
    if (!judgement.failed[gradient.id]) judged[gradient.id] = {};
  OracleOptions options = OracleOptionsOf(criteria);
  options.suspect = SuspectKeyHead(attention, output);
  std::vector<std::pair<double, OutputAllowances>> fitting;  // The tightest budget gives the highest ratio.
  for (int names = 1; names <= kMaxNames && fitting.empty(); ++names) {
    for (const Allowances set : SetsBeside(declared[judgement.worst->output] | Idle(attention, output), names)) {
      if (!MayCover(attention, output, judgement, declared | set)) continue;
      const std::optional<ErrorSize> seen = size(set);
      if (!seen) return std::nullopt;
      if (seen != ErrorSize::kAlike) continue;
      const OutputAllowances added(set, outputs);
      const Judgement again = Judge(attention, Expect(attention, declared | added, options), judged, EmptyRows::kAny);
      if (!IsBeyondBudget(again.verdict)) fitting.emplace_back(-again.figures.ratio, added);
    }
  }
  std::ranges::sort(fitting);
  for (const auto& [ratio, added] : fitting) sets.push_back(added);
  return sets;
}

}  // namespace attnfuzz
