#include "db/prune.h"

#include <algorithm>
#include <cstdlib>

#include "db/pacer.h"
#include "db/run_writer.h"

namespace attnfuzz {
namespace {

constexpr int64_t kBatchRows = 20'000;
constexpr double kSilentSeconds = 60;  // After which a run on another host counts as dead, as in the view `runs`.

int64_t Bytes(const Database& database) {
  return *database.QueryInt("PRAGMA page_count") * *database.QueryInt("PRAGMA page_size");
}

// Works from the end, so that few pages are moved only to be dropped later.
int64_t DropPassing(const Database& database, int64_t run, bool dry_run, Pacer& pacer) {
  const int64_t first = run << kSequenceBits;
  int64_t past = (run + 1) << kSequenceBits, dropped = 0;
  if (dry_run)
    return *database.QueryInt("SELECT count(*) FROM _fuzzed WHERE key >= ? AND key < ? AND verdict = 0", first, past);
  while (const auto last = database.QueryInt(
             "SELECT key FROM _fuzzed WHERE key >= ? AND key < ? AND verdict = 0 ORDER BY key DESC LIMIT 1", first,
             past)) {
    past = std::max(first, *last - kBatchRows);
    Transaction transaction(database);
    database.Execute("DELETE FROM _fuzzed WHERE key BETWEEN ? AND ? AND verdict = 0", past, *last);
    dropped += database.Changes();
    database.ExecuteScript("PRAGMA incremental_vacuum");
    transaction.Commit();
    pacer.Yield();
  }
  return dropped;
}

}  // namespace

int64_t Pruned::Results() const {
  int64_t results = 0;
  for (const Run& run : runs) results += run.results;
  return results;
}

Pruned Prune(const Database& database, double seconds, bool dry_run) {
  Pruned pruned{.bytes_before = Bytes(database)};
  std::vector<std::pair<int64_t, Pruned::Run>> old;
  const double now = UnixTime();
  Statement row = database.Query(R"(SELECT number, id, datetime(started, 'unixepoch'), status, updated, host, process
                                    FROM _run WHERE updated <= ? ORDER BY started)",
                                 now - seconds);
  while (row.Next()) {
    const bool lives = row.Text(5) == HostName() ? ProcessIdentity(std::atoi(row.Text(6).c_str())) == row.Text(6)
                                                 : row.Real(4) > now - kSilentSeconds;
    if (row.Text(3) == "running" && lives) {
      pruned.live.push_back(row.Text(1));
    } else {
      old.push_back({row.Int(0), {row.Text(1), row.Text(2)}});
    }
  }
  Pacer pacer;
  for (auto run = old.rbegin(); run != old.rend(); ++run)
    run->second.results = DropPassing(database, run->first, dry_run, pacer);
  for (const auto& [number, run] : old) {
    if (run.results > 0) pruned.runs.push_back(run);
  }
  if (!dry_run) database.ExecuteScript("PRAGMA wal_checkpoint(PASSIVE)");  // In WAL mode, this is what cuts the file.
  pruned.bytes_after = Bytes(database);
  return pruned;
}

}  // namespace attnfuzz
