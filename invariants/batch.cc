// The bits do not depend on the other sequences. If each sequence gets in any batch what it gets alone, then all
// batches agree, whatever their size, order, lengths and values.
#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "invariants/invariant.h"

namespace attnfuzz {

std::vector<Relative> SequencesAlone(const Original& original) {
  const Case& c = original.c;
  if (c.batch < 2 || !CanLoseRows(c)) return {};
  // The last lies furthest from where it would be alone, and the shortest differ most from what the longest make of the
  // call. An empty one has nothing to compare.
  const auto shortest = [&](int64_t (Case::*length)(int64_t) const) {
    return std::ranges::min(std::views::iota(int64_t{0}, c.batch), {},
                            [&](int64_t b) { return std::pair(c.QLen(b) * c.KvLen(b) == 0, (c.*length)(b)); });
  };
  std::vector<Relative> relatives;
  for (const int64_t b : std::set{c.seed % c.batch, c.batch - 1, shortest(&Case::QLen), shortest(&Case::KvLen)}) {
    if (c.QLen(b) == 0 || c.KvLen(b) == 0) continue;
    Relative alone = Again(original, fmt::format("with sequence {} alone", b));
    KeepSequence(alone, b);
    alone.outputs.reset(kDsinks);  // It is a sum over the batch.
    if (original.domain.Contains(alone.c)) relatives.push_back(std::move(alone));
  }
  return relatives;
}

}  // namespace attnfuzz
