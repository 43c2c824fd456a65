// From a case to the arrays of a recording.
#include <algorithm>

#include "cases/layout/forms.h"
#include "cases/recipe/case_text.h"
#include "cases/recipe/fields.h"
#include "recordings/recording.h"

namespace attnfuzz {
namespace {

// An axis of size 0 cannot be split into heads again, so such a call keeps four axes.
bool MergesHeads(const Call& call) {
  const Attention& a = call.attention;
  return call.storage.layout == Layout::kBSH && std::min({a.q_heads(), a.head_dim(), a.v_dim()}) > 0;
}

Tensor InLayout(const Call& call, const Tensor& batched) {
  const Tensor view = call.storage.layout == Layout::kBHSD ? batched : batched.Transposed(1, 2);
  Tensor copy = view.As(view.dtype);
  if (MergesHeads(call)) {
    copy.rank = 3;
    copy.shape = {view.shape[0], view.shape[1], view.shape[2] * view.shape[3], 1};
    copy.strides = {copy.strides[0], copy.strides[1], 1, 0};
  }
  return copy;
}

// A file has no strides, and no room for pages that lie far apart.
Call WithPlainStorage(Call call) {
  Storage& storage = call.storage;
  storage.q = storage.k = storage.v = storage.out = storage.mask = storage.dout = {};
  storage.mask_expand = storage.dout_expand = false;
  storage.shared_buffer = SharedBuffer::kNone;
  if (storage.page_order == PageOrder::kFar) storage.page_order = PageOrder::kShuffled;
  return call;
}

Metadata MetadataOf(const Case& c) {
  Metadata metadata = {{"attnfuzz_case", CaseLine(c)}};
  const auto add = [&](const std::string& name, bool wanted) {
    const Field& field = GetField(name);
    if (wanted && field.AppliesTo(c)) metadata[name] = field.Text(field.get(c));
  };
  for (const char* name : {"form", "layout", "dtype", "block_q", "block_k"}) add(name, true);
  for (const char* name : {"kv_dtype", "q_dtype", "scales_per"}) add(name, c.IsQuantized());
  for (const Field& field : OptionFields()) add(field.name, !field.words.empty() || !field.IsDefault(c));
  for (const char* name : {"window_left", "window_right"}) add(name, c.options.HasWindow());
  if (c.storage.v_in_k) metadata["head_dim_v"] = std::to_string(c.VDim());
  add("start_pos", c.kv_lens.empty());
  add("q_heads", c.storage.layout == Layout::kBSH);
  return metadata;
}

}  // namespace

Arrays ToArrays(const Case& c, const Call& call) {
  const Call plain = WithPlainStorage(call);
  Frame frame(plain);
  const Tensor arena = Tensor::Uninitialized(DType::kBool, {frame.bytes()});
  frame.Write(arena.data);
  Arrays arrays{.metadata = MetadataOf(c)};
  for (const Slot& slot : frame.slots()) {
    if (!slot.write) continue;
    const bool follows_layout =
        !IsPacked(c.storage.form) && slot.tensor.rank == 4 && slot.name != "mask" && slot.name != "blocks";
    arrays.tensors[slot.name] = follows_layout ? InLayout(call, slot.tensor) : slot.tensor.As(slot.tensor.dtype);
  }
  return arrays;
}

Tensor AsRecorded(const Call& call, const Output& output, const Tensor& tensor, double spare) {
  if (output.rows == Output::kByHead) return tensor;
  const bool by_key = output.rows == Output::kByKey;
  const auto with_spare_rows = [&](const Tensor& rows, int axis) {
    if (!by_key) return rows;
    std::vector<int64_t> shape = rows.Shape();
    shape[axis] += call.storage.spare_keys;
    Tensor longer = Tensor::Uninitialized(DType::kF64, shape);
    std::fill_n(reinterpret_cast<double*>(longer.data), longer.Count(), spare);
    Copy(rows, longer.Slice(axis, 0, rows.shape[axis]));
    return longer;
  };
  if (!IsPacked(call.storage.form)) return tensor.rank == 4 ? InLayout(call, with_spare_rows(tensor, 2)) : tensor;
  Tensor packed = with_spare_rows(Pack(tensor, (by_key ? KeyLengths : QueryLengths)(call.attention)), 0);
  if (tensor.rank == 4) return packed;
  packed.rank = 2;
  return packed.Transposed(0, 1).As(packed.dtype);
}

}  // namespace attnfuzz
