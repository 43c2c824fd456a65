#include "cases/values/expand.h"

#include <numeric>

#include "cases/values/crop.h"
#include "cases/values/masks.h"
#include "cases/values/patterns.h"
#include "cases/values/per_head.h"

namespace attnfuzz {
namespace {

Tensor KeysOrValues(const Case& c, Tensor (*crop)(const Case&), Tensor (*make)(const Case&)) {
  if (c.storage.shared_buffer == SharedBuffer::kSame) return MakeQueries(c);
  return c.recording != 0 ? crop(c) : make(c);
}

Tensor KeysOf(const Case& c) { return KeysOrValues(c, CropKeys, MakeKeys); }

Tensor ValuesOf(const Case& c, const Tensor& k) {
  return c.storage.v_in_k ? k.Slice(3, 0, c.VDim()) : KeysOrValues(c, CropValues, MakeValues);
}

Tensor Optional(const Case& c, bool wanted, Tensor (*crop)(const Case&), Tensor (*make)(const Case&)) {
  if (!wanted) return {};
  return c.recording != 0 ? crop(c) : make(c);
}

Call ExpandAround(const Case& c, const Tensor& k, const Tensor& v) {
  const bool sparse = c.storage.form == Form::kSparse;
  return {.attention = {.q = c.recording != 0 ? CropQueries(c) : MakeQueries(c),
                        .k = k,
                        .v = v,
                        .q_lens = c.q_lens,
                        .kv_lens = c.kv_lens,
                        .options = c.options,
                        .mask = Optional(c, c.mask != MaskKind::kNone, CropMask, MakeMask),
                        .blocks = sparse ? MakeBlocks(c) : Tensor{},
                        .block_q = sparse ? c.block_q : 0,
                        .block_k = sparse ? c.block_k : 0,
                        .indices = Optional(c, c.indices != KeyLists::kNone, CropKeyLists, MakeKeyLists),
                        .alibi_slopes = Optional(c, c.alibi != Alibi::kNone, CropSlopes, MakeSlopes),
                        .sinks = Optional(c, c.sinks != Sinks::kNone, CropSinks, MakeSinks)},
          .storage = c.storage,
          .params = c.params};
}

}  // namespace

Call Expand(const Case& c) {
  const Tensor k = KeysOf(c);
  return ExpandAround(c, k, ValuesOf(c, k));
}

std::vector<Call> ExpandSteps(const Case& c) {
  const Tensor k = KeysOf(c), v = ValuesOf(c, k);
  std::vector<Call> calls;
  Case step = c;
  step.storage.capacity = std::max(c.storage.capacity, c.kv_len);
  step.kv_len = c.kv_len - c.q_len - std::accumulate(c.steps.begin(), c.steps.end(), int64_t{0});
  for (const int64_t tokens : c.steps) {
    step.q_len = tokens;
    step.kv_len += tokens;
    calls.push_back(ExpandAround(step, k.Slice(2, 0, step.kv_len), v.Slice(2, 0, step.kv_len)));
  }
  calls.push_back(ExpandAround(c, k, v));
  return calls;
}

std::vector<Step> StepsOf(const Case& c) {
  std::vector<Step> steps;
  const auto add = [&](const Case& source, Step::Check check, std::optional<size_t> earlier) {
    for (size_t index = 0; index <= source.steps.size(); ++index) steps.push_back({check, earlier, index});
  };
  for (size_t n = 0; n < c.before.size(); ++n) add(c.before[n], Step::kNothing, n);
  add(c, c.storage.invalid == Invalid::kNone ? Step::kWithinBudget : Step::kRejected, std::nullopt);
  return steps;
}

}  // namespace attnfuzz
