#include "db/prune.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "db/moved_log.h"
#include "db/pacer.h"
#include "db/sampler.h"

namespace attnfuzz {
namespace {

constexpr int64_t kBatchRows = 20'000;
constexpr double kSilentSeconds = 60;  // After which a run on another host counts as dead, as in the view `runs`.
constexpr int kBatchPages = 256;
constexpr int kPasses = static_cast<int>(Verdict::kPass), kAllVerdicts = kVerdictCount;

// It can be given the database again after a failure, and goes on from there.
class Pruner {
 public:
  explicit Pruner(const PruneOptions& options) : options_(options) {}

  // Returns false if it stopped after one batch, as `briefly` asks.
  bool Work(const Database& database, bool briefly) {
    if (pruned_.bytes_before == 0) ListRuns(database);
    const bool done = DropAll(database, briefly);
    pruned_.bytes_after = database.Bytes();
    // In WAL mode, this is what cuts the file.
    if (briefly || pruned_.bytes_after < pruned_.bytes_before) database.Checkpoint();
    return done;
  }

  Pruned Result() {
    std::ranges::copy_if(runs_, std::back_inserter(pruned_.runs), [](const Run& run) { return run.results > 0; });
    return pruned_;
  }

 private:
  struct Run : Pruned::Run {
    int64_t number;
    bool is_old;
    int last_verdict = kPasses;  // Of those that it is to lose.
  };

  void ListRuns(const Database& database) {
    const double now = UnixTime();
    runs_.clear();
    pruned_.live.clear();
    Statement row = database.Query(
        "SELECT number, id, datetime(started, 'unixepoch'), status, updated, host, process FROM _run ORDER BY started");
    while (row.Next()) {
      const bool lives = row.Text(5) == HostName() ? ProcessIdentity(std::atoi(row.Text(6).c_str())) == row.Text(6)
                                                   : row.Real(4) > now - kSilentSeconds;
      const bool is_old = row.Real(4) <= now - options_.seconds;
      if (row.Text(3) != "running" || !lives) {
        runs_.push_back({{row.Text(1), row.Text(2)}, row.Int(0), is_old});
      } else if (is_old || options_.max_bytes) {
        pruned_.live.push_back(row.Text(1));
      }
    }
    pruned_.bytes_before = database.Bytes();
  }

  // In a dry run, an estimate.
  int64_t BytesLeft(const Database& database) const {
    int64_t bytes = database.UsedBytes();
    for (const Run& run : runs_) bytes -= options_.dry_run ? run.results * kResultBytes : 0;
    return bytes;
  }

  bool DropAll(const Database& database, bool briefly) {
    // From the end, so that few pages are moved only to be dropped later.
    for (auto run = runs_.rbegin(); run != runs_.rend(); ++run) {
      if (run->is_old && !Drop(database, *run, kPasses, briefly)) return false;
    }
    for (Run& run : runs_) {
      const bool too_large = options_.max_bytes && BytesLeft(database) > *options_.max_bytes;
      if ((too_large || run.last_verdict == kAllVerdicts) && !Drop(database, run, kAllVerdicts, briefly)) return false;
    }
    // A run that thinned its log has left pages spare, which may be all that the file has too much.
    while (options_.max_bytes && !options_.dry_run && database.Bytes() > *options_.max_bytes) {
      const int64_t before = database.Bytes();
      if (database.SpareBytes() > 0) database.ExecuteScript(fmt::format("PRAGMA incremental_vacuum({})", kBatchPages));
      if (database.Bytes() == before) break;
      if (briefly) return false;
      pacer_.Yield();
    }
    return true;
  }

  bool Drop(const Database& database, Run& run, int last_verdict, bool briefly) {
    run.last_verdict = std::max(run.last_verdict, last_verdict);
    const int64_t first = run.number << kSequenceBits;
    int64_t past = (run.number + 1) << kSequenceBits;
    if (options_.dry_run) {
      run.results = *database.QueryInt("SELECT count(*) FROM _fuzzed WHERE key >= ? AND key < ? AND verdict <= ?",
                                       first, past, last_verdict);
      return true;
    }
    while (const auto from = database.QueryInt(R"(
               SELECT min(key) FROM (SELECT key FROM _fuzzed WHERE key >= ? AND key < ? AND verdict <= ?
                                     ORDER BY key DESC LIMIT ?))",
                                               first, past, last_verdict, kBatchRows)) {
      Transaction transaction(database);
      database.Execute("DELETE FROM main._fuzzed WHERE key >= ? AND key < ? AND verdict <= ?", *from, past,
                       last_verdict);
      const int64_t dropped = database.Changes();
      database.ExecuteScript("PRAGMA incremental_vacuum");
      transaction.Commit();
      run.results += dropped;
      past = *from;
      if (briefly) return false;
      pacer_.Yield();
    }
    return true;
  }

  PruneOptions options_;
  std::vector<Run> runs_;  // Those that have ended, oldest first.
  Pruned pruned_;
  Pacer pacer_;
};

}  // namespace

int64_t Pruned::Results() const {
  int64_t results = 0;
  for (const Run& run : runs) results += run.results;
  return results;
}

Pruned Prune(const std::string& path, const PruneOptions& options) {
  Pruner pruner(options);
  for (bool done = false; !done;) {
    try {
      done = pruner.Work(Database(path, Database::kExisting), false);
    } catch (const DatabaseFull&) {  // A few batches free enough for the log to fit beside the file again.
      const MovedLog log(path);
      done = pruner.Work(Database(path, Database::kAlone), true);
    }
  }
  return pruner.Result();
}

}  // namespace attnfuzz
