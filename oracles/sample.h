// Which rows of a call the oracle computes.
#pragma once

#include "oracles/oracle.h"

namespace attnfuzz {

// A key costs the f64 oracle its two products and, for its exponentials and budget, about this many multiply-adds more.
inline constexpr double kWorkPerKey = 64;

inline double KeyWork(const Attention& a) { return static_cast<double>(a.head_dim() + a.v_dim()) + kWorkPerKey; }

// The multiply-adds of a call if every query saw every key.
double DenseWork(const Attention& attention);

// Lists the rows in `expected.rows` and sets `expected.sampled`. Lists all of them if they cost no more than `work`
// multiply-adds, and otherwise about that much of them, but four or more in each head of each sequence.
// Query heads that share a key head get the same queries.
void ChooseRows(const Attention& attention, double work, Expected& expected);

}  // namespace attnfuzz
