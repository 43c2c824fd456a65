// Drawing and mutating cases inside a domain. It knows how kernels tend to fail, but nothing of any kernel.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cases/recipe/domain.h"

namespace attnfuzz {

using ParamChoices = std::map<std::string, std::vector<std::string>>;

class Generator {
 public:
  explicit Generator(Domain domain, ParamChoices params = {});

  const Domain& domain() const { return domain_; }

  // A case whose Work is at most about `max_work`, unless the domain has none so small. Empty if the domain seems to
  // be.
  std::optional<Case> Draw(Random& random, double max_work) const;

  // A neighbour of `parent`, likewise.
  std::optional<Case> Mutate(const Case& parent, Random& random, double max_work) const;

  // `parent` with other values in the same tensors, so that a kernel need not compile again.
  std::optional<Case> Revalue(const Case& parent, Random& random) const;

  // For other ways to draw: one of the domain's forms, and the case with params and inside the domain.
  Form DrawForm(Random& random) const { return forms_.empty() ? Form::kDense : random.Among(forms_); }
  void DrawEncoding(Case& c, Random& random, double chance) const;  // Likewise, if the domain has any.
  void DrawPass(Case& c, Random& random) const;                     // With or without a backward pass, likewise.
  std::optional<Case> Complete(Case c, Random& random) const;

 private:
  void DrawParams(Case& c, Random& random) const;
  std::optional<Case> Finish(Case c, Random& random) const;

  Domain domain_;
  ParamChoices params_;
  std::vector<Form> forms_;
  std::vector<Encoded> encodings_;
  bool takes_plain_ = true;
  bool takes_backward_ = false;
};

}  // namespace attnfuzz
