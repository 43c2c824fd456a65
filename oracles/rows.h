// What can be said of a row without computing it: which keys it may see, and whether it is judged.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "oracles/oracle.h"

namespace attnfuzz {

// Appends the keys that every rule but the mask leaves to a row: rising ranges, none empty and no two touching.
void AppendKeyRanges(const Attention& attention, const ExpectedRow& row, std::vector<KeyRange>& ranges);

// The largest magnitude in some rows of one head, or NaN if they hold one. The tensor has no scales.
double LargestOf(const Tensor& tensor, int64_t batch, int64_t head, KeyRange tokens);

// Whether a key head's K and V, within Attention::Reach, are small enough that no correct kernel overflows.
bool IsTameHead(const Attention& attention, int64_t batch, int64_t kv_head);

struct HeadFacts {
  bool tame = false;
  bool row_budgets = false;
};

HeadFacts InspectHead(const Attention& attention, int64_t batch, int64_t kv_head, Allowances allow);

struct RowFacts {
  bool sees_key = false;
  bool tame = true;  // The query, the head and the bias. NaN is not tame, nor is a bias of +infinity.
  bool nan_query = false;
};

// The facts that follow from the query alone.
RowFacts InspectQuery(const Attention& attention, const ExpectedRow& row);

// Sets `live`, `empty` and `nan`.
inline void Classify(const RowFacts& facts, ExpectedRow& row) {
  row.live = facts.tame && facts.sees_key;
  row.empty = facts.tame && !facts.sees_key;
  row.nan = facts.nan_query && facts.sees_key;
}

struct VisibleKey {
  int64_t key;
  double bias;
};

// Classifies a row and lists its visible keys, one element at a time by Attention::Bias: the plain definition, which
// the SIMD oracle is tested against.
std::vector<VisibleKey> InspectRow(const Attention& attention, bool tame_head, ExpectedRow& row);

// `count` elements of a float type, `stride` elements apart, as doubles. A bool becomes a bias: 0 or -infinity.
void ReadElements(DType dtype, const std::byte* from, int64_t stride, int64_t count, double* to);

// One row of Q, K or V, with its scales if it has any.
inline void ReadRow(const Tensor& tensor, const Scales& scales, int64_t b, int64_t h, int64_t token, double* to) {
  if (scales) return Dequantize(tensor, scales, b, h, token, to);
  ReadElements(tensor.dtype, tensor.At(b, h, token), tensor.strides[3], tensor.shape[3], to);
}

}  // namespace attnfuzz
