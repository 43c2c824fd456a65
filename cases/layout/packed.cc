// Sequences end to end in [tokens, H, D].
#include <numeric>

#include "cases/layout/forms.h"

namespace attnfuzz {
namespace {

// Where each sequence starts, and where the last one ends.
std::vector<int64_t> Starts(const std::vector<int64_t>& lengths) {
  std::vector<int64_t> starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  return starts;
}

void AddPacked(Frame& frame, const Plane& plane, const std::vector<int64_t>& starts, int64_t spare = 0) {
  const Tensor& source = plane.values;
  const Frame::SlotLayout slot{
      plane.name, source.dtype, {starts.back() + spare, source.shape[1], source.shape[3]}, {}, plane.placement};
  frame.Add(slot, [source, starts, spare, unused = plane.unused](const Tensor& to) {
    FillUnused(to.Slice(0, starts.back(), spare), unused);
    for (int64_t b = 0; b < source.shape[0]; ++b) {
      const int64_t length = starts[b + 1] - starts[b];
      Copy(Tokens(source, b, length), to.Slice(0, starts[b], length));
    }
  });
}

}  // namespace

Tensor Tokens(const Tensor& batched, int64_t b, int64_t length) {
  return batched.Slice(0, b, 1).Slice(2, 0, length).Transposed(0, 2).Transposed(2, 3);
}

Tensor Pack(const Tensor& batched, const std::vector<int64_t>& lengths) {
  const std::vector<int64_t> starts = Starts(lengths);
  Tensor packed = Tensor::Uninitialized(batched.dtype, {starts.back(), batched.shape[1], batched.shape[3]});
  for (int64_t b = 0; b < batched.shape[0]; ++b)
    Copy(Tokens(batched, b, lengths[b]), packed.Slice(0, starts[b], lengths[b]));
  return packed;
}

void AddPackedQueries(Frame& frame) {
  const Attention& a = frame.call().attention;
  const std::vector<int64_t> starts = Starts(QueryLengths(a));
  for (const Plane& plane : QueryPlanes(frame.call())) AddPacked(frame, plane, starts);
  AddIndices(frame, "cu_seqlens_q", starts);
  AddIndices(frame, "q_lens", QueryLengths(a));
  AddIndices(frame, "kv_lens", KeyLengths(a));
  AddMask(frame);
  for (const Output& output : kForwardOutputs) {
    const DType dtype = output.dtype.value_or(a.dtype());
    frame.Add(output.has_channels ? Frame::SlotLayout{output.name,
                                                      dtype,
                                                      {starts.back(), a.q_heads(), a.v_dim()},
                                                      {},
                                                      frame.call().storage.out}
                                  : Frame::SlotLayout{output.name, dtype, {a.q_heads(), starts.back()}});
  }
}

void PlanPacked(Frame& frame) {
  const Attention& a = frame.call().attention;
  const std::vector<int64_t> starts = Starts(KeyLengths(a));
  AddPackedQueries(frame);
  for (const Plane& plane : KeyPlanes(frame.call())) AddPacked(frame, plane, starts, frame.call().storage.spare_keys);
  AddIndices(frame, "cu_seqlens_k", starts);
}

Tensor Unpack(const Attention& a, const Output& output, const Tensor& packed) {
  const Tensor tokens = output.has_channels ? packed : packed.Transposed(0, 1);
  Tensor padded = Tensor::Zeros(packed.dtype, a.Shape(output));
  for (int64_t b = 0, start = 0; b < a.batch(); start += a.Length(output, b++))
    Copy(tokens.Slice(0, start, a.Length(output, b)), Tokens(padded, b, a.Length(output, b)));
  return padded;
}

}  // namespace attnfuzz
