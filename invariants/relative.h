// Two calls that an invariant relates, and the rows in which they must agree.
#pragma once

#include <functional>
#include <string>

#include "cases/call.h"
#include "cases/recipe/domain.h"

namespace attnfuzz {

// A valid case and its last call, both as the kernel gets them.
struct Original {
  const Case& c;
  const Call& call;
  const Domain& domain;  // The kernel's.
};

struct OutputRow {
  int64_t batch = 0, head = 0, token = 0;
};

struct Relative {
  std::string text;  // How it differs, such as "with sequence 2 alone".
  Case c;            // Has the shape and options of `call`, but other values.
  Call call;
  int64_t first_sequence = 0, first_query = 0;  // Where its rows start among the original's.
  OutputSet outputs = OutputSet().set();        // Those that must agree.
  // In which of its rows they must. By default, in all.
  std::function<bool(const Output&, const OutputRow&)> shares;
  bool needs_fresh_worker = false;
};

// The original's call once more, without those that came before it.
Relative Again(const Original& original, std::string text);

// Normalizes `c` after a change, and gives `call` its options and storage.
void Reconcile(Relative& relative);

// A far stride goes to the outermost axis longer than 1, so with fewer rows it could move to another.
inline bool CanLoseRows(const Case& c) { return c.storage.FarTensors() == 0; }

// Both keep some of a call's rows, with all that goes with them. They leave `c` and `call` reconciled.
void KeepSequence(Relative& relative, int64_t b);
// The queries from `begin` to `end`, and the keys up to the last of those. The call is causal and aligned bottom right,
// and its sequences have equally many queries.
void KeepQueries(Relative& relative, int64_t begin, int64_t end);

// Calls `visit` with each row of an output that both calls must agree in: the original's, and then the relative's.
void ForEachSharedRow(const Relative& relative, const Output& output,
                      const std::function<void(const OutputRow&, const OutputRow&)>& visit);

}  // namespace attnfuzz
