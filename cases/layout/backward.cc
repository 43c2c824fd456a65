// The tensors of the backward pass. Each has the shape of one that the form has laid out already.
#include "cases/layout/forms.h"

namespace attnfuzz {
namespace {

Frame::SlotLayout Like(const Frame& frame, std::string_view other, const char* name, Placement placement) {
  const Storage& storage = frame.call().storage;
  const Tensor& tensor = frame.Find(other)->tensor;
  return {name, tensor.dtype, tensor.Shape(), tensor.rank == 4 ? AxisOrder(storage.layout) : std::vector<int>(),
          placement};
}

// A loss gives padding no gradient. Anything else there would rightly reach dK and dV, if a kernel computes those rows.
void AddDout(Frame& frame) {
  const Attention& a = frame.call().attention;
  const Storage& storage = frame.call().storage;
  Frame::SlotLayout slot = Like(frame, "out", "dout", storage.dout);
  if (storage.dout_expand) slot.expanded = std::exchange(slot.shape, std::vector<int64_t>(slot.shape.size(), 1));
  frame.Add(slot, [&a, &storage](const Tensor& to) {
    if (to.Count() == 0) return;
    if (storage.dout_expand) return FillBits(to, a.dout.data);
    if (IsPacked(storage.form)) return Copy(Pack(a.dout, QueryLengths(a)), to);
    CopySequences(a.dout, a.q_lens, to, {.size = SizeOf(to.dtype)});
  });
}

}  // namespace

void PlanBackward(Frame& frame) {
  AddDout(frame);
  Placement placement = frame.call().storage.out;
  if (placement.strides >= Strides::kFar) placement.strides = Strides::kContiguous;
  for (const Output& output : kGradients) {
    if (frame.call().attention.Has(output))
      frame.Add(Like(frame, output.name + 1, output.name, output.has_channels ? placement : Placement()));
  }
}

}  // namespace attnfuzz
