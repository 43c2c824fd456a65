// Calls on a KV cache. Decode only reads it; the cache form appends its last q_len keys first.
#include <algorithm>

#include "cases/layout/forms.h"

namespace attnfuzz {
namespace {

void AddCache(Frame& frame, const std::string& name, const Tensor& source, Placement placement, Holds holds) {
  const Attention& a = frame.call().attention;
  const Storage& storage = frame.call().storage;
  const int64_t capacity = storage.capacity > 0 ? storage.capacity : source.shape[2], tokens = a.q.shape[2];
  Frame::SlotLayout slot{name + "_cache", source.dtype, source.Shape(), AxisOrder(storage.layout), placement};
  slot.shape[2] = capacity;
  Slot& cache =
      frame.Add(slot, [&, holds](const Tensor& to) { CopySequences(source, a.kv_lens, to, storage.fill, holds); });
  if (storage.form == Form::kDecode) return;

  cache.undo = [&, holds, capacity, tokens](const Tensor& to) {
    if (storage.v_in_k && holds == Holds::kValues) return;
    for (int64_t b = 0; b < a.batch(); ++b) {
      const int64_t end = std::min(a.KvLen(b), capacity), start = std::min(a.KvLen(b) - tokens, end);
      FillUnused(to.Slice(0, b, 1).Slice(2, start, end - start), storage.fill, holds);
    }
  };
  slot.name = name;
  slot.shape[2] = tokens;
  if (placement.strides >= Strides::kFar) slot.placement.strides = Strides::kContiguous;
  frame.Add(slot, [&, tokens](const Tensor& to) {
    for (int64_t b = 0; b < a.batch(); ++b)
      Copy(source.Slice(0, b, 1).Slice(2, a.KvLen(b) - tokens, tokens), to.Slice(0, b, 1));
  });
}

}  // namespace

void PlanCache(Frame& frame) {
  const Attention& a = frame.call().attention;
  AddBatchedQueries(frame);
  AddCache(frame, "k", a.k, frame.call().storage.k, Holds::kKeys);
  AddCache(frame, "v", a.v, frame.call().storage.v, Holds::kValues);
  AddIndices(frame, "kv_lens", KeyLengths(a));
}

}  // namespace attnfuzz
