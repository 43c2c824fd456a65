// A set of cases, in the syntax of --only.
//
//   dtype=f16,bf16  kv_len=1..4096  mask!=bool  q_len<=64    values, ranges and bounds
//   kv_len%128=0                                            a remainder
//   q_len=kv_len  q_len<=kv_len                             another field
//   q_lens<=kv_lens                                         in each sequence
//   mask=none|causal=none                                   either
//   causal=any                                              no limit; in a kernel's domain, this opts in
//   strides=contiguous,padded  offsets=0                    the field of that kind of every tensor
//   contiguous  plain  no-corners                           named sets
//
// Clauses are separated by spaces and must all hold. One about a field that a case does not use, such as page_size in a
// dense case, holds.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/random.h"
#include "cases/recipe/case.h"
#include "cases/recipe/fields.h"

namespace attnfuzz {

struct Term {
  struct Range {
    double low, high;  // NaN for an absent scale.
  };

  const Field* field = nullptr;
  // With `other`, the ranges bound field - other. With a modulus, they bound the remainder.
  const Field* other = nullptr;
  int64_t modulus = 0;
  std::vector<Range> ranges;
  bool negated = false;

  bool Holds(const Case& c) const;
};

struct Clause {
  std::vector<Term> terms;  // One must hold.
  std::string text;

  bool Holds(const Case& c) const;
};

class Domain {
 public:
  Domain() = default;  // Every case.

  // Throws InputError.
  static Domain Parse(std::string_view text);

  // A kernel's declaration. Each opt-in field that no clause of its own names stays at its default, so that a kernel
  // never gets an option that its author did not know of.
  static Domain ParseDeclared(std::string_view text);

  // Whether the field has a clause of its own.
  bool Names(const Field& field) const;

  // Each field that the text sets equal to something in a clause of its own, with the words that this leaves it.
  static std::map<std::string, std::vector<std::string>> Equalities(std::string_view text);

  Domain operator&(const Domain& other) const;

  // Without the clauses that mention any of these fields.
  Domain Without(const std::vector<std::string_view>& fields) const;

  bool Contains(const Case& c) const { return Broken(c) == nullptr; }

  // Likewise, whatever its earlier calls are.
  bool Holds(const Case& c) const;

  // The first clause that the case, or one of its earlier calls, breaks.
  const Clause* Broken(const Case& c) const;

  // Whether the clauses about this field alone let it have this value.
  bool Allows(const Field& field, double value) const;

  // Changes as few fields as it can to bring a case inside. False if it finds no way, as in an empty domain.
  bool Project(Case& c, Random& random, int rounds = 32) const;

  // One round of that, which leaves the case unnormalized and unchecked.
  void Approach(Case& c, Random& random) const;

  const std::vector<Clause>& clauses() const { return clauses_; }
  std::string Text() const;

 private:
  void Add(const std::string& clause);
  void Satisfy(const Term& term, Case& c, Random& random) const;

  std::vector<Clause> clauses_;
};

}  // namespace attnfuzz
