#include "invariants/invariant.h"

#include <algorithm>

#include "base/errors.h"
#include "base/limits.h"
#include "base/words.h"

namespace attnfuzz {

InvariantId ParseInvariant(std::string_view name) {
  const std::string word = Lowercase(Trim(name));
  std::vector<std::string> names;
  for (const Invariant& invariant : kInvariants) {
    if (word == invariant.name) return invariant.id;
    names.emplace_back(invariant.name);
  }
  throw InputError("an invariant is one of {}, not '{}'{}", Join(names, ", "), Excerpt(name), Suggestion(word, names));
}

Invariants ParseInvariants(std::string_view text) {
  Invariants invariants;
  for (const std::string& name : Split(text, ", "))
    Lowercase(name) == "all" ? invariants.set() : invariants.set(ParseInvariant(name));
  return invariants;
}

}  // namespace attnfuzz
