// How the tests compare two oracles.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "base/random.h"
#include "oracles/oracle.h"

namespace attnfuzz {

// The first difference, or "". A budget may be up to 0.1% too high, and too low only by the noise of f64.
inline std::string Difference(const Expected& fast, const Expected& exact) {
  const auto differs = [](double got, double got_budget, double want, double budget) {
    return !(std::fabs(got - want) <= 1e-7 * budget && got_budget >= budget * (1 - 1e-7) &&
             got_budget <= budget * 1.001);
  };
  const auto describe = [](size_t row, const char* what, double got, double got_budget, double want, double budget) {
    return (testing::Message() << "row " << row << ", " << what << ": " << got << " within " << got_budget << ", not "
                               << want << " within " << budget)
        .GetString();
  };
  if (fast.rows.size() != exact.rows.size()) return "the rows";
  if (!(std::fabs(fast.max_score - exact.max_score) <= 1e-6 * (1 + exact.max_score))) return "max_score";
  for (size_t r = 0; r < exact.rows.size(); ++r) {
    const ExpectedRow &x = fast.rows[r], &y = exact.rows[r];
    if (x.live != y.live || x.decided != y.decided || x.empty != y.empty || x.nan != y.nan) {
      return "the class of row " + std::to_string(r);
    }
    if (!y.decided) continue;
    if (differs(0, x.row_budget, 0, y.row_budget)) return describe(r, "length", 0, x.row_budget, 0, y.row_budget);
    for (const Output& output : kForwardOutputs) {
      const ExpectedOutput &got = fast[output.id], &want = exact[output.id];
      for (size_t i = r * want.width; i < (r + 1) * want.width; ++i) {
        if (differs(got.exact[i], got.budget[i], want.exact[i], want.budget[i]))
          return describe(r, output.name, got.exact[i], got.budget[i], want.exact[i], want.budget[i]);
      }
    }
  }
  return "";
}

// None for an even seed.
inline Allowances DrawAllowances(uint64_t seed) {
  Random random(~seed);
  return static_cast<Allowances>(seed % 2 == 0 ? 0 : random.Bits() & random.Bits() & kEveryAllowance);
}

}  // namespace attnfuzz
