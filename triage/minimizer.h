// Shrinking a failing case to a local minimum.
#pragma once

#include <functional>
#include <vector>

#include "cases/recipe/case.h"
#include "oracles/verdict.h"
#include "search/generator.h"

namespace attnfuzz {

// A total order: fewer earlier calls, then fewer options, then smaller sizes, then blander values, then field by field.
bool Simpler(const Case& a, const Case& b, const ParamChoices& params = {});

// The case with each of a few patterns of values that between them show most faults.
std::vector<Case> WithRevealingValues(const Case& c);
// Likewise for another order of sums, which shows in noise, but in a small case only by luck.
std::vector<Case> WithOtherNoise(const Case& c);

struct ShrinkProblem {
  std::function<bool(const Case&)> allowed;  // Cheap: whether a candidate may be tried at all.
  std::function<bool(const Case&)> fails;    // Whether it fails as the first case did. Asked once per candidate.
  std::function<bool()> exhausted;
  ParamChoices params;
  bool costly_shapes = false;  // Each new shape takes seconds, so only a few sizes are tried.
  // The verdict on a candidate that `fails` has denied: it may have failed in another way, or been refused.
  std::function<Verdict(const Case&)> verdict = [](const Case&) { return Verdict::kPass; };
  // Other chances for a candidate that does not fail.
  std::vector<Case> (*revealing)(const Case&) = WithRevealingValues;
};

struct Shrunk {
  Case c;
  bool minimal = true;  // False if the effort ran out first.
};

Shrunk Minimize(const Case& failing, const ShrinkProblem& problem);

}  // namespace attnfuzz
