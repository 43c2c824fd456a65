// Copying a run back from local disk while it goes on, one part at a time.
#pragma once

#include <optional>
#include <string>

#include "base/paths.h"
#include "db/merge.h"

namespace attnfuzz {

class Shipper {
 public:
  // Ships the next run that begins in `local`, as parts in `destination`. It makes them beside `local`.
  Shipper(const Database& local, fs::path destination);

  // Whether the run has a finding that no part has, or has its first results.
  bool HasUrgentNews() const;

  // Writes what is new as one part, and then frees the local disk of it. Throws InputError, after which the next call
  // takes up the same results.
  void Ship();

 private:
  std::optional<int64_t> Run() const;
  std::string FindingIds(int64_t run) const;
  void DropShipped(int64_t run) const;

  const Database& local_;
  fs::path destination_;
  int64_t last_old_run_, parts_ = 0;
  Selection next_;
  std::string shipped_findings_;
};

// Makes a database that is one self-contained file, with no log beside it. Replaces whatever was at `path`.
void WriteExtract(const fs::path& path, const Connection& source, const Selection& selection);

}  // namespace attnfuzz
