// Each form of attention adds its tensors to a frame. kernels/include/attnfuzz_plugin.h lists them.
#pragma once

#include "cases/encodings/append.h"
#include "cases/layout/frame.h"
#include "cases/layout/planes.h"

namespace attnfuzz {

void PlanDense(Frame& frame);  // Also padded and sparse.
void PlanCache(Frame& frame);  // Also decode.
void PlanPacked(Frame& frame);
void PlanPaged(Frame& frame);
void PlanBackward(Frame& frame);  // After one of the others.

// What the kernel has written for the new tokens of a quantized cache, and what is wrong with that.
Appended ReadAppended(const Frame& frame);
std::optional<std::string> AppendFault(const Call& call, const Appended& appended);

// Sequence b of [B, H, S, D] as a view with the axes of packed storage, [length, H, D, 1].
Tensor Tokens(const Tensor& batched, int64_t b, int64_t length);

// The sequences of [B, H, S, D] end to end, as [T, H, D].
Tensor Pack(const Tensor& batched, const std::vector<int64_t>& lengths);

// An output [T, H, Dv] or [H, T], as a padded tensor with the batch first.
Tensor Unpack(const Attention& attention, const Output& output, const Tensor& packed);

// What the forms share.

// Sets every element to the one at `bits`.
void FillBits(const Tensor& tensor, const void* bits);

void FillUnused(const Tensor& tensor, const Unused& unused);

// Copies each sequence's rows between [B, H, S, D] tensors, as far as they fit, and fills the target's other rows.
void CopySequences(const Tensor& from, const std::vector<int64_t>& lengths, const Tensor& to, const Unused& unused);

// The order in memory of the axes [B, H, S, D].
std::vector<int> AxisOrder(Layout layout);

void AddIndices(Frame& frame, const char* name, std::vector<int64_t> values, const std::vector<int64_t>& shape = {});
std::vector<int64_t> QueryLengths(const Attention& attention);
std::vector<int64_t> KeyLengths(const Attention& attention);

void AddMask(Frame& frame);
void AddOptionTensors(Frame& frame);
void AddSharedScales(Frame& frame);  // Those that are no plane.

// q, mask and the outputs, for the forms that keep a batch axis and for those that do not, which add the lengths.
void AddBatchedQueries(Frame& frame);
void AddPackedQueries(Frame& frame);

}  // namespace attnfuzz
