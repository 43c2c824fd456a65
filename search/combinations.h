// The pairs and triples of classes that judged cases have met.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "search/classes.h"
#include "search/generator.h"

namespace attnfuzz {

// A set of combinations of one, two or three classes.
class Combinations {
 public:
  Combinations();

  // From Bits(). Those of two sets add up by a bitwise or.
  explicit Combinations(std::string_view bits);
  std::string Bits() const;

  // Changes with the table of classes, and so with the meaning of the bits.
  static uint64_t Version();

  // Every combination of these classes.
  void AddAll(const ClassSet& classes);

  // One combination, and no part of it.
  void Add(const ClassSet& combination);

  // The classes that it holds together with a and b, which may be one. Only those from b on are reliable, and a <= b.
  const ClassSet& With(size_t a, size_t b) const { return rows_[b * (b + 1) / 2 + a]; }

  void operator|=(const Combinations& other);

 private:
  ClassSet& Row(size_t a, size_t b) { return rows_[b * (b + 1) / 2 + a]; }

  std::vector<ClassSet> rows_;
};

inline constexpr size_t kListedMissing = 5;

// What is known of the combinations that a domain allows.
struct Coverage {
  struct Share {
    int64_t met = 0, possible = 0;
  };

  // The combinations that are neither met nor ruled out, the simplest first. Of one that is listed, no larger one is.
  std::vector<ClassSet> Missing(size_t most) const;
  Share Pairs() const;
  Share Triples() const;

  // Looks for a case of each class and pair.
  void RuleOut(const Domain& domain);

  // Likewise for the first few of Missing.
  void CheckSimplest(const Domain& domain);

  // Until most triples are met, any case meets many.
  bool IsWorthAiming();

  // A small case with a missing triple, whose values are yet to be drawn.
  std::optional<Case> Aim(const Domain& domain, Random& random, double max_work);

  Combinations met, ruled_out;  // No case of the domain seems to have one that is ruled out, or any that holds it.
  std::vector<ClassSet> aims;   // Those that Aim has yet to try.
  std::optional<Case> costly;   // One of its cases, which waits for a higher `max_work`.
  int64_t asked = 0;            // Whether aiming is worth it.
};

}  // namespace attnfuzz
