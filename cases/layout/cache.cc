// Calls on a KV cache. Decode only reads it; the cache form appends its last q_len keys first.
#include <algorithm>

#include "cases/layout/forms.h"

namespace attnfuzz {
namespace {

void AddNewTokens(Frame& frame, const Plane& plane) {
  const Call& call = frame.call();
  const Attention& a = call.attention;
  const Tensor& source = !a.k_scales ? plane.values : plane.IsOfValues() ? call.unquantized.v : call.unquantized.k;
  const int64_t tokens = a.q.shape[2];
  Frame::SlotLayout slot{plane.name, source.dtype, source.Shape(), AxisOrder(call.storage.layout), plane.placement};
  slot.shape[2] = tokens;
  if (plane.placement.strides >= Strides::kFar) slot.placement.strides = Strides::kContiguous;
  frame.Add(slot, [&a, source, tokens](const Tensor& to) { Copy(LastTokens(a, source, tokens), to); });
}

void AddCache(Frame& frame, const Plane& plane) {
  const Attention& a = frame.call().attention;
  const Storage& storage = frame.call().storage;
  const int64_t capacity = storage.capacity > 0 ? storage.capacity : a.k.shape[2], tokens = a.q.shape[2];
  Frame::SlotLayout slot{plane.CacheName(), plane.values.dtype, plane.values.Shape(), AxisOrder(storage.layout),
                         plane.placement};
  slot.shape[2] = capacity;
  Slot& cache =
      frame.Add(slot, [&a, plane](const Tensor& to) { CopySequences(plane.values, a.kv_lens, to, plane.unused); });
  if (storage.form == Form::kDecode) return;

  const bool is_alias = storage.v_in_k && plane.IsOfValues();
  cache.undo = [&a, unused = plane.unused, is_alias, capacity, tokens](const Tensor& to) {
    for (int64_t b = 0; !is_alias && b < a.batch(); ++b) {
      const int64_t end = std::min(a.KvLen(b), capacity), start = std::min(a.KvLen(b) - tokens, end);
      FillUnused(to.Slice(0, b, 1).Slice(2, start, end - start), unused);
    }
  };
  cache.has_own_append = static_cast<bool>(a.k_scales);
  if (!plane.is_scales) AddNewTokens(frame, plane);
}

Operand ReadAppended(const Frame& frame, const std::string& name, Scales scales) {
  const Attention& a = frame.call().attention;
  const auto last = [&](const std::string& slot) { return LastTokens(a, frame.Find(slot)->tensor, a.q.shape[2]); };
  const auto [codes, held] = UnpackedCodes(last(name + "_cache"), scales.encoding());
  if (scales.IsPerToken()) scales.values = held ? held : last(name + "_descale");
  return {codes, scales};
}

}  // namespace

void PlanCache(Frame& frame) {
  AddBatchedQueries(frame);
  for (const Plane& plane : KeyPlanes(frame.call())) AddCache(frame, plane);
  AddIndices(frame, "kv_lens", KeyLengths(frame.call().attention));
}

Appended ReadAppended(const Frame& frame) {
  const Attention& a = frame.call().attention;
  return {ReadAppended(frame, "k", a.k_scales), ReadAppended(frame, "v", a.v_scales)};
}

std::optional<std::string> AppendFault(const Call& call, const Appended& appended) {
  const Attention& a = call.attention;
  const auto fault = AppendFault(a, "k_cache", LastTokens(a, call.unquantized.k, a.q.shape[2]), appended.k);
  if (fault || call.storage.v_in_k) return fault;
  return AppendFault(a, "v_cache", LastTokens(a, call.unquantized.v, a.q.shape[2]), appended.v);
}

}  // namespace attnfuzz
