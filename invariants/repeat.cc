// The bits depend neither on chance nor on the calls before.
#include "invariants/invariant.h"

namespace attnfuzz {

// State that an earlier call left for good, such as a tuned tile size, shows only against a worker that never saw it.
std::vector<Relative> Repeats(const Original& original) {
  std::vector<Relative> relatives = {Again(original, "in the next call")};
  if (!original.c.before.empty())
    relatives.emplace_back(Again(original, "without the earlier calls")).needs_fresh_worker = true;
  return relatives;
}

}  // namespace attnfuzz
