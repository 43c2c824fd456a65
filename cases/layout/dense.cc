// Dense, padded and block-sparse calls: K and V have the axes of Q.
#include "cases/layout/forms.h"

namespace attnfuzz {
namespace {

void AddKeys(Frame& frame, const Plane& plane) {
  const Call& call = frame.call();
  const Tensor& source = plane.values;
  Frame::SlotLayout slot{plane.name, source.dtype, source.Shape(), AxisOrder(call.storage.layout), plane.placement};
  if (call.storage.invalid == Invalid::kKvMismatch && plane.IsOfValues()) ++slot.shape[2];
  slot.shape[2] += call.storage.spare_keys;
  slot.expanded = slot.shape;
  if (source.Count() > 0 && call.storage.SharesBatch()) slot.shape[0] = 1;
  if (source.Count() > 0 && call.storage.SharesHeads()) slot.shape[1] = 1;
  frame.Add(slot, [&call, plane](const Tensor& to) {
    CopySequences(plane.values, call.attention.kv_lens, to, plane.unused);
  });
}

}  // namespace

void PlanDense(Frame& frame) {
  const Attention& a = frame.call().attention;
  const Storage& storage = frame.call().storage;
  AddBatchedQueries(frame);
  for (const Plane& plane : KeyPlanes(frame.call())) AddKeys(frame, plane);
  if (storage.form == Form::kDense) return;
  AddIndices(frame, "q_lens", QueryLengths(a));
  AddIndices(frame, "kv_lens", KeyLengths(a));
  if (a.blocks) frame.Add({"blocks", DType::kU16, a.blocks.Shape()}, [&](const Tensor& to) { Copy(a.blocks, to); });
}

}  // namespace attnfuzz
