// The bits do not depend on how a causal sequence is cut. The whole is held against a prefill of its first half, a
// prefill that goes on from there, and a last decoding step. As the lengths vary, the cuts fall everywhere.
#include <fmt/format.h>

#include <algorithm>

#include "cases/recipe/restate.h"
#include "invariants/invariant.h"

namespace attnfuzz {
namespace {

// Whether the queries are the last tokens of each sequence, and can be cut at the same places in all.
bool CanBeCut(const Case& c) {
  const bool is_square = c.q_len == c.kv_len && c.kv_lens.empty();
  const bool has_every_key = std::ranges::min(c.kv_lens.empty() ? std::vector{c.kv_len} : c.kv_lens) >= c.q_len;
  return (c.options.causal == Causal::kBottomRight || (c.options.causal == Causal::kTopLeft && is_square)) &&
         c.q_len > 1 && c.q_lens.empty() && has_every_key &&
         c.storage.form != Form::kSparse &&               // Its lists are of whole blocks of queries.
         c.storage.shared_buffer != SharedBuffer::kSame;  // Q could not stay K.
}

}  // namespace

std::vector<Relative> Chunks(const Original& original) {
  if (!CanBeCut(original.c) || !CanLoseRows(original.c)) return {};
  const int64_t queries = original.c.q_len, cuts[] = {0, queries / 2, queries - 1, queries};
  std::vector<Relative> relatives;
  for (size_t n = 1; n < std::size(cuts); ++n) {
    const int64_t begin = cuts[n - 1], end = cuts[n];
    if (begin == end) continue;
    Relative chunk =
        Again(original, end - begin == 1 ? fmt::format("with query {} as a step of its own", begin)
                                         : fmt::format("with queries {} to {} as a chunk", begin, end - 1));
    chunk.c.options.causal = Causal::kBottomRight;
    KeepQueries(chunk, begin, end);
    chunk.outputs = OutputSet().set(kOut).set(kLse).set(kDq);  // The other gradients are sums over the queries.
    // A kernel that aligns top left decodes with no causal rule, and takes a later prefill through a mask.
    const std::optional<Case> restated = Restate(chunk.c, original.domain);
    if (!restated) continue;
    chunk.call = RestateCall(chunk.call, chunk.c, *restated);
    chunk.c = *restated;
    relatives.push_back(std::move(chunk));
  }
  return relatives;
}

}  // namespace attnfuzz
