#include "fuzz/fits.h"

#include <algorithm>
#include <bit>

#include "cases/case_text.h"
#include "fuzz/needs.h"

namespace attnfuzz {
namespace {

constexpr int kMaxNames = 3, kNeighbours = 160, kCompiledShapes = 4;
constexpr double kSearchWork = 4e9;

// The other rules are about other rows, and have findings of their own.
bool HasWrongValues(Verdict verdict) { return verdict == Verdict::kOverBudget || verdict == Verdict::kNonfinite; }

std::vector<Reading> Candidates(Trial& trial, const Kernel& kernel, const Result& result, const Reading& base,
                                int names) {
  std::vector<Reading> candidates, conventions = ConventionsFor(trial.c(), result);
  conventions.emplace_back();
  const Allowances unused = kEveryAllowance & ~(kernel.rules().allow | base.allow);
  for (const Reading& convention : conventions) {
    if ((convention.conventions & base.conventions) != 0) continue;
    if (HasWrongValues(Rejudge(trial, kernel, result, base | convention | Reading{unused}).result.verdict)) continue;
    for (Allowances allow = 0; allow <= unused; ++allow) {
      if ((allow & ~unused) != 0 || std::popcount(allow) + std::popcount(convention.conventions) != names) continue;
      const Rejudged again = Rejudge(trial, kernel, result, base | convention | Reading{allow});
      // No allowance excuses overflow, or a value in a row that sees nothing.
      const bool excusable = result.verdict == Verdict::kOverBudget || convention;
      const bool decided = again.result.verdict != Verdict::kUndecided || convention;
      if (excusable && decided && again.keeps_rows && again.result.verdict != result.verdict &&
          !HasWrongValues(again.result.verdict)) {
        candidates.push_back(convention | Reading{allow});
      }
    }
  }
  return candidates;
}

// Other values in the same shape, and then in shapes a little larger. The options stay, so that other faults stay away.
std::vector<Case> Neighbours(const Case& c, const Generator& generator, bool compiles) {
  std::vector<Case> cases = Revealers(c);
  Random random(CaseId(c));
  Case shape = c;
  for (double work = 0; cases.size() < kNeighbours && work < kSearchWork; work += Work(shape)) {
    if (cases.size() >= kNeighbours / 4 && cases.size() % (compiles ? kNeighbours / kCompiledShapes : 2) == 0) {
      shape = c;
      shape.q_len += random.LogUpTo(8) - 1, shape.kv_len += random.LogUpTo(24) - 1;
      if (random.Chance(0.3)) shape.kv_len = shape.q_len = std::min<int64_t>(shape.kv_len, shape.q_len + 32);
      if (c.head_dim < 8) shape.head_dim = random.OneOf<int64_t>({c.head_dim, 8, 16, 24, 32});
      if (!generator.domain().Project(shape, random)) shape = c;
    }
    std::optional<Case> next = generator.Revalue(shape, random);
    cases.push_back(next && next->nan_q == NanQuery::kNone ? *next : shape);
  }
  return cases;
}

// A convention holds for the whole kernel. So it is no explanation if some case that passes now would fail under it.
void DropContradicted(std::vector<Reading>& candidates, Kernel& kernel, const Case& c, const Reading& base,
                      const Generator& generator) {
  Random random(CaseId(c));
  const auto has_convention = [](const Reading& reading) { return reading.conventions != 0; };
  for (int n = 0;
       n < (kernel.compiles() ? kCompiledShapes : kNeighbours) && std::ranges::any_of(candidates, has_convention);
       ++n) {
    const std::optional<Case> other = n % 2 == 0 ? generator.Draw(random, 1e5) : generator.Mutate(c, random, 1e5);
    if (!other || IsCorner(*other, 0)) continue;
    Trial trial(*other);
    const std::optional<Result> seen = trial.Run(kernel, {.patience = Patience::kShort});
    if (seen && (seen->verdict == Verdict::kCrash || seen->verdict == Verdict::kHang)) return;
    if (!seen || Rejudge(trial, kernel, *seen, base).result.verdict != Verdict::kPass) continue;
    std::erase_if(candidates, [&](const Reading& reading) {
      return has_convention(reading) &&
             Rejudge(trial, kernel, *seen, base | reading).result.verdict == Verdict::kOverBudget;
    });
  }
}

}  // namespace

Fits FindFits(Kernel& kernel, const Case& c, const Result& result, const Reading& base, const Generator& generator,
              const std::function<bool(const Case&)>& known) {
  if (!result.message.empty() || result.verdict == Verdict::kNanHidden || !c.before.empty()) return {};
  Trial trial(c);
  for (int names = 1; names <= kMaxNames; ++names) {
    std::vector<Reading> candidates = Candidates(trial, kernel, result, base, names);
    DropContradicted(candidates, kernel, c, base, generator);
    std::vector<std::pair<double, Reading>> alive;  // With the sum of its ratios: a tighter budget gives a higher one.
    for (const Reading& reading : candidates) alive.emplace_back(0, reading);
    Fits fits;
    for (const Case& neighbour : alive.empty() ? std::vector<Case>() : Neighbours(c, generator, kernel.compiles())) {
      if (alive.empty() || !generator.domain().Contains(neighbour) || known(neighbour)) continue;
      Trial next(neighbour);
      const std::optional<Result> seen = next.Run(kernel);
      if (seen && (seen->verdict == Verdict::kCrash || seen->verdict == Verdict::kHang)) break;
      if (!seen || !HasWrongValues(seen->verdict)) continue;
      for (auto& [sum, reading] : alive) {
        const Result again = Rejudge(next, kernel, *seen, base | reading).result;
        sum = again.verdict == Verdict::kOverBudget ? -1 : sum + std::min(again.figures.ratio, 1.0);
      }
      std::erase_if(alive, [](const auto& entry) { return entry.first < 0; });
      if (!fits.over_budget && Rejudge(next, kernel, *seen, base).result.verdict == Verdict::kOverBudget)
        fits.over_budget = neighbour;
    }
    if (alive.empty()) continue;
    std::ranges::sort(alive, {}, [](const auto& entry) {
      return std::tuple(-entry.first, entry.second.conventions, entry.second.allow);
    });
    for (const auto& [sum, reading] : alive) fits.readings.push_back(reading);
    return fits;
  }
  return {};
}

}  // namespace attnfuzz
