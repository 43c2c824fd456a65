// Dense, padded and block-sparse calls: K and V have the axes of Q.
#include "cases/layout/forms.h"

namespace attnfuzz {
namespace {

void AddKeys(Frame& frame, const char* name, const Tensor& source, Placement placement, Holds holds) {
  const Call& call = frame.call();
  Frame::SlotLayout slot{name, source.dtype, source.Shape(), AxisOrder(call.storage.layout), placement};
  if (call.storage.invalid == Invalid::kKvMismatch && holds == Holds::kValues) ++slot.shape[2];
  slot.shape[2] += call.storage.spare_keys;
  slot.expanded = slot.shape;
  if (source.Count() > 0 && call.storage.SharesBatch()) slot.shape[0] = 1;
  if (source.Count() > 0 && call.storage.SharesHeads()) slot.shape[1] = 1;
  frame.Add(slot, [&call, &source, holds](const Tensor& to) {
    CopySequences(source, call.attention.kv_lens, to, call.storage.fill, holds);
  });
}

}  // namespace

void PlanDense(Frame& frame) {
  const Attention& a = frame.call().attention;
  const Storage& storage = frame.call().storage;
  AddBatchedQueries(frame);
  AddKeys(frame, "k", a.k, storage.k, Holds::kKeys);
  AddKeys(frame, "v", a.v, storage.v, Holds::kValues);
  if (storage.form == Form::kDense) return;
  AddIndices(frame, "q_lens", QueryLengths(a));
  AddIndices(frame, "kv_lens", KeyLengths(a));
  if (a.blocks) frame.Add({"blocks", DType::kU16, a.blocks.Shape()}, [&](const Tensor& to) { Copy(a.blocks, to); });
}

}  // namespace attnfuzz
