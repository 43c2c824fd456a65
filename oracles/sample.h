// Which rows of a call the oracle computes.
#pragma once

#include <optional>

#include "oracles/oracle.h"

namespace attnfuzz {

// A key costs the f64 oracle its two products and, for its exponentials and budget, about this many multiply-adds more.
inline constexpr double kWorkPerKey = 64;

inline constexpr double kExactSlowdown = 1600;    // Of a multiply-add in multiprecision against one in SIMD f64.
inline constexpr double kWorkPerThread = 0x1p23;  // Less would not pay for starting one.
inline double KeyWork(const Attention& a) { return static_cast<double>(a.head_dim() + a.v_dim()) + kWorkPerKey; }

// The multiply-adds of a call if every query saw every key.
double DenseWork(const Attention& attention);

// Lists the rows in `expected.rows` and sets `expected.sampled`. Lists all of them if they cost no more than `work`
// multiply-adds, and otherwise about that much of them, but four or more in each head of each sequence.
// Query heads that share a key head get the same queries. dK and dV sum over all of those, so the sample of a call with
// a backward pass has whole key heads: two or more, the first and the last among them, and `suspect`.
void ChooseRows(const Attention& attention, double work, Expected& expected, std::optional<int64_t> suspect = {});

// The first key head that Expect's sample leaves out, though a gradient of it is not finite or as large as unwritten
// memory. Only the oracle can tell whether that is allowed there. Key heads are numbered through the batch.
std::optional<int64_t> SuspectKeyHead(const Attention& attention, const Outputs& outputs);

}  // namespace attnfuzz
