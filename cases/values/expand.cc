#include "cases/values/expand.h"

#include <numeric>

#include "cases/values/codes.h"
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

// A call that has only its K and V.
Call WithKeys(const Case& c) {
  const Tensor k = KeysOf(c);
  Call call{.attention = {.k = k, .v = ValuesOf(c, k)}};
  QuantizeKeys(c, call);
  return call;
}

// Adds the rest, and keeps as many of the keys as the case has.
Call ExpandAround(const Case& c, Call call) {
  const bool sparse = c.storage.form == Form::kSparse;
  const Attention keys = call.attention;
  call.attention = {.q = c.recording != 0 ? CropQueries(c) : MakeQueries(c),
                    .k = keys.k.Slice(2, 0, c.kv_len),
                    .v = keys.v.Slice(2, 0, c.kv_len),
                    .q_lens = c.q_lens,
                    .kv_lens = c.kv_lens,
                    .options = c.options,
                    .mask = Optional(c, c.mask != MaskKind::kNone, CropMask, MakeMask),
                    .blocks = sparse ? MakeBlocks(c) : Tensor{},
                    .block_q = sparse ? c.block_q : 0,
                    .block_k = sparse ? c.block_k : 0,
                    .indices = Optional(c, c.indices != KeyLists::kNone, CropKeyLists, MakeKeyLists),
                    .alibi_slopes = Optional(c, c.alibi != Alibi::kNone, CropSlopes, MakeSlopes),
                    .sinks = Optional(c, c.sinks != Sinks::kNone, CropSinks, MakeSinks),
                    .k_scales = keys.k_scales.Tokens(0, c.kv_len),
                    .v_scales = keys.v_scales.Tokens(0, c.kv_len),
                    .dout = Optional(c, c.backward, CropDout, MakeDout)};
  call.storage = c.storage;
  call.params = c.params;
  for (Tensor* tensor : {&call.unquantized.k, &call.unquantized.v})
    if (*tensor) *tensor = tensor->Slice(2, 0, c.kv_len);
  QuantizeQueries(c, call);
  return call;
}

}  // namespace

Call Expand(const Case& c) { return ExpandAround(c, WithKeys(c)); }

std::vector<Call> ExpandSteps(const Case& c) {
  const Call keys = WithKeys(c);
  std::vector<Call> calls;
  Case step = c;
  step.storage.capacity = std::max(c.storage.capacity, c.kv_len);
  step.kv_len = c.kv_len - c.q_len - std::accumulate(c.steps.begin(), c.steps.end(), int64_t{0});
  for (const int64_t tokens : c.steps) {
    step.q_len = tokens;
    step.kv_len += tokens;
    calls.push_back(ExpandAround(step, keys));
  }
  calls.push_back(ExpandAround(c, keys));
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
