// Adding what one database holds to another. Runs are told apart by their ids, so nothing is ever added twice.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cases/recipe/case.h"
#include "db/database.h"

namespace attnfuzz {

// Whether the first case is the smaller reproducer.
using CaseOrder = std::function<bool(const Case&, const Case&)>;

// The part of a source to take. By default, all of it.
struct Selection {
  static constexpr int64_t kNoResults = std::numeric_limits<int64_t>::max();

  std::optional<std::set<int64_t>> runs;  // Their numbers in the source. Findings come with the runs that met them.
  int64_t first_sequence = 0;             // Earlier results are left for another merge to bring.
  int64_t corpus_after = 0;               // An id in the source.

  // If set, only the open findings and the corpus of these kernels, which is what a search starts from.
  std::optional<std::set<std::string>> inheritance;
};

struct Merged {
  int64_t new_runs = 0, updated_runs = 0, results = 0, new_findings = 0, other_rows = 0;
  std::vector<int64_t> runs;  // The numbers in the target of one source's runs, new or not. A sum leaves them out.

  bool Any() const { return new_runs + updated_runs + results + new_findings + other_rows > 0; }
  Merged& operator+=(const Merged& other);
};

// Throws InputError, which names it, unless `path` is a database that this release reads.
void CheckSource(const std::string& path);

// Adds a consistent snapshot of the file at `source`, which may be live or read-only, but must not be open in this
// process. The caller holds a Transaction on `target`. Throws InputError, which names the source.
Merged MergeFile(const Database& target, const std::string& source, const CaseOrder& simpler,
                 const Selection& selection = {});

// The same from an open database, on which the caller holds a StableView.
Merged MergeOpen(const Database& target, const Connection& source, const CaseOrder& simpler,
                 const Selection& selection);

// After the last source: drops findings that every run has taken back, and the oldest of an overgrown corpus.
void FinishMerge(const Database& target);

// While it lives, a connection sees the database as it was at the first read, and keeps no writer waiting in WAL mode.
class StableView {
 public:
  explicit StableView(const Connection& connection);

 private:
  Statement reading_;
};

}  // namespace attnfuzz
