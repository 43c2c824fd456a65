// Choosing the invariants under which a search holds a case against its relatives.
#pragma once

#include <array>

#include "harness/trial.h"

namespace attnfuzz {

// A promised invariant gets every case, for as long as it holds. Any other gets a small share of the effort.
class Pairing {
 public:
  // `effort` is all that the kernel has had so far.
  Invariants Choose(const Case& c, const Kernel& kernel, double effort) const;
  // `effort` is that of the case with its pairs.
  void Spend(const Case& c, const Result& result, double effort);

  // Clauses for the next case, now and then, that suit the promise which has had the fewest pairs.
  static std::string Steering(const PairTallies& tallies, Random& random);

  // Now and then gives a case of 16 bits the values under which the order of its sums shows.
  static void Sharpen(Case& c, bool tests_promise, const Domain& domain, Random& random);

 private:
  std::array<double, kInvariantCount> on_pairs_{}, on_failures_{};
  double on_fresh_workers_ = 0;
  int64_t fresh_workers_ = 0;
};

}  // namespace attnfuzz
