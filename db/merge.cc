#include "db/merge.h"

#include <unistd.h>

#include "base/paths.h"
#include "db/combinations.h"
#include "db/corpus.h"
#include "db/merge_parts.h"
#include "db/recordings.h"
#include "db/schema.h"

namespace attnfuzz {
namespace {

int64_t CasesOf(const Connection& database, int64_t run) {
  return database.QueryInt("SELECT sum(count) FROM _entry e JOIN _total ON entry = e.id WHERE run = ?", run)
      .value_or(0);
}

// `row` is the source's, with all the columns of _run.
RunPair MergeRunRow(MergeJob& job, const Statement& row) {
  constexpr int kUpdated = 4, kStatus = 5;
  RunPair run{.theirs = row.Int(0), .their_cases = CasesOf(job.source, row.Int(0))};
  if (Statement ours = job.target.Query("SELECT number, updated FROM _run WHERE id = ?", row.Text(1)); ours.Next()) {
    run.ours = ours.Int(0);
    run.our_cases = CasesOf(job.target, run.ours);
    run.newer = std::pair(run.their_cases, row.Real(kUpdated)) > std::pair(run.our_cases, ours.Real(1));
    job.merged.updated_runs += run.newer;
  } else {
    Statement insert = job.target.Query("INSERT INTO _run VALUES (?,?,?,?,?,?,?,?,?,?,?,?)");
    insert.With(nullptr).AndRest(row, 1).Run();
    run.ours = *job.target.QueryInt("SELECT last_insert_rowid()");
    run.newer = true;
    ++job.merged.new_runs;
  }
  if (run.newer) {  // Nothing will go on with it in this file.
    const std::string status = row.Text(kStatus) == "running" ? "interrupted" : row.Text(kStatus);
    job.target.Execute("UPDATE _run SET updated = ?, status = ? WHERE number = ?", row.Real(kUpdated), status,
                       run.ours);
  }
  return run;
}

void MergeEntries(MergeJob& job, RunPair& run) {
  Statement upsert = job.target.Query(R"(INSERT INTO _entry VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?)
      ON CONFLICT (run, kernel) DO UPDATE SET covered = excluded.covered, skipped = excluded.skipped)");
  Statement replace = job.target.Query("REPLACE INTO _total VALUES (?, ?, ?, ?)");
  for (Statement entry = job.source.Query("SELECT * FROM _entry WHERE run = ? ORDER BY id", run.theirs);
       entry.Next();) {
    if (run.newer) upsert.With(nullptr, run.ours).AndRest(entry, 2).Run();
    const int64_t id =
        job.target.QueryInt("SELECT id FROM _entry WHERE run = ? AND kernel = ?", run.ours, entry.Text(2)).value();
    run.entries[entry.Int(0)] = id;
    if (!run.newer) continue;
    for (Statement total = job.source.Query("SELECT * FROM _total WHERE entry = ?", entry.Int(0)); total.Next();)
      replace.With(id).AndRest(total, 1).Run();
  }
}

void MergeAccepted(MergeJob& job, const RunPair& run) {
  for (const auto& [theirs, ours] : run.entries) {
    Statement mark = job.source.Query("SELECT kernel, time FROM _accepted WHERE entry = ?", theirs);
    if (!mark.Next()) continue;
    job.target.Execute(R"(
        INSERT INTO _accepted SELECT ?1, ?2, ?3 WHERE NOT EXISTS (SELECT 1 FROM _unaccepted WHERE entry = ?2 AND time >= ?3)
        ON CONFLICT (kernel, entry) DO UPDATE SET time = ?3 WHERE time < ?3)",
                       mark.Text(0), ours, mark.Real(1));
    job.merged.other_rows += job.target.Changes();
  }
}

void MergeCorpus(MergeJob& job) {
  const auto& kernels = job.selection.inheritance;
  Statement insert = job.target.Query("INSERT OR IGNORE INTO _corpus VALUES (?, ?, ?)");
  Statement row = job.source.Query("SELECT * FROM _corpus WHERE id > ? ORDER BY id", job.selection.corpus_after);
  while (row.Next()) {
    if (kernels && !kernels->contains(row.Text(1))) continue;
    insert.With(nullptr).AndRest(row, 1).Run();
    job.merged.other_rows += job.target.Changes();
  }
  for (const std::string& kernel : KernelsWithCombinations(job.source)) {
    if (kernels && !kernels->contains(kernel)) continue;
    for (const auto& [key, bits] : LoadCombinations(job.source, kernel))
      job.merged.other_rows += AddCombinations(job.target, kernel, key, bits);
  }
}

// SQLite cannot read a file in WAL mode without making others beside it, unless it is told that nothing will change.
bool IsFrozen(const fs::path& path) {
  const fs::path file = fs::canonical(path);
  if (fs::exists(file.string() + "-wal") || fs::exists(file.string() + "-journal")) return false;
  constexpr fs::perms kWrite = fs::perms::owner_write | fs::perms::group_write | fs::perms::others_write;
  return (fs::status(file).permissions() & kWrite) == fs::perms::none || access(file.c_str(), W_OK) != 0 ||
         access(file.parent_path().c_str(), W_OK) != 0;
}

}  // namespace

Merged& Merged::operator+=(const Merged& other) {
  new_runs += other.new_runs;
  updated_runs += other.updated_runs;
  results += other.results;
  new_findings += other.new_findings;
  other_rows += other.other_rows;
  return *this;
}

// A statement that has not run to its end holds a read transaction open.
StableView::StableView(const Connection& connection) : reading_(connection.Query("SELECT id FROM _verdict")) {
  reading_.Next();
}

void CheckSource(const std::string& path) {
  std::error_code error;
  if (!fs::exists(path, error)) throw InputError("there is no database at '{}'", path);
  if (fs::is_directory(path, error)) throw InputError("{} is a folder; name the databases in it", path);
  try {
    if (!Database::Exists(path)) throw InputError("{} is empty", path);
  } catch (const InputError& refusal) {
    const std::string_view message = refusal.what();  // Its advice on --db does not apply to a source.
    throw InputError(std::string(message.substr(0, message.rfind("; name another file"))));
  }
}

Merged MergeOpen(const Database& target, const Connection& source, const CaseOrder& simpler,
                 const Selection& selection) {
  MergeJob job{target, source, simpler, selection};
  std::vector<RunPair> newer;
  for (Statement row = source.Query("SELECT * FROM _run ORDER BY number"); row.Next();) {
    if (selection.runs && !selection.runs->contains(row.Int(0))) continue;
    RunPair run = MergeRunRow(job, row);
    job.merged.runs.push_back(run.ours);
    MergeEntries(job, run);
    MergeResults(job, run);
    MergeAccepted(job, run);
    if (run.newer) newer.push_back(std::move(run));
  }
  for (const RunPair& run : newer) MergeFindings(job, run);
  job.merged.other_rows += MergeRecordings(target, source);
  // A source with no news would only bring back what the corpus has since let go.
  if (job.merged.Any() || selection.inheritance) MergeCorpus(job);
  return job.merged;
}

Merged MergeFile(const Database& target, const std::string& source, const CaseOrder& simpler,
                 const Selection& selection) {
  CheckSource(source);
  try {
    const auto merge = [&](const Connection& file) {
      ShowAsPresentSchema(file);
      const StableView view(file);
      return MergeOpen(target, file, simpler, selection);
    };
    return IsFrozen(source) ? merge(Connection(source, Connection::Access::kImmutable))
                            : merge(Database(source, Database::kExisting));
  } catch (const DatabaseError& error) {
    std::string_view message = error.what();
    if (message.starts_with(source + ": ")) message.remove_prefix(source.size() + 2);
    throw DatabaseError("cannot merge {}: {}", source, message);
  } catch (const std::exception& error) {  // A row refers to one that is missing, or its JSON is broken.
    throw InputError("cannot merge {}: it is damaged ({})", source, error.what());
  }
}

void FinishMerge(const Database& target) {
  target.Execute("DELETE FROM _finding WHERE NOT EXISTS (SELECT 1 FROM _sighting WHERE finding = id)");
  DropUnusedRecordings(target);
  TrimCorpus(target);
}

}  // namespace attnfuzz
