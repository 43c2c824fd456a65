#include "cluster/shipper.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>

#include "cluster/array.h"
#include "db/pacer.h"
#include "db/sampler.h"
#include "harness/process.h"

namespace attnfuzz {
namespace {

// Some file systems cannot sync a folder, and say so with EINVAL.
std::error_code Sync(const fs::path& path) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file.get() >= 0 && (fsync(file.get()) == 0 || errno == EINVAL)) return {};
  return {errno, std::generic_category()};
}

// The copy is on stable storage before it has its name, and is read-only, so that readers take no lock on it.
void Publish(const fs::path& file, const fs::path& name) {
  constexpr fs::perms kWrite = fs::perms::owner_write | fs::perms::group_write | fs::perms::others_write;
  const fs::path partial = name.string() + ".partial";
  std::error_code error, ignored;
  fs::copy_file(file, partial, error);
  if (!error) fs::permissions(partial, kWrite, fs::perm_options::remove, error);
  if (!error) error = Sync(partial);
  if (!error) fs::rename(partial, name, error);
  if (!error) error = Sync(name.parent_path());
  if (!error) return;
  fs::remove(partial, ignored);
  throw InputError("cannot save {}: {}", name.string(), error.message());
}

}  // namespace

void WriteExtract(const fs::path& path, const Connection& source, const Selection& selection) {
  std::error_code ignored;  // If it cannot be removed, it cannot be written either.
  fs::remove(path, ignored);
  const Database extract(path, Database::kCreate);
  extract.ExecuteScript("PRAGMA journal_mode = DELETE");
  Transaction transaction(extract);
  MergeOpen(extract, source, IsSimplerCase, selection);
  transaction.Commit();
}

Shipper::Shipper(const Database& local, fs::path destination)
    : local_(local),
      destination_(std::move(destination)),
      last_old_run_(local.QueryInt("SELECT max(number) FROM _run").value_or(0)),
      next_{.corpus_after = local.QueryInt("SELECT max(id) FROM _corpus").value_or(0)} {}

std::optional<int64_t> Shipper::Run() const {
  return local_.QueryInt("SELECT number FROM _run WHERE number > ?", last_old_run_);
}

std::string Shipper::FindingIds(int64_t run) const {
  Statement ids = local_.Query("SELECT group_concat(finding) FROM _sighting WHERE run = ?", run);
  ids.Next();
  return ids.Text(0);
}

bool Shipper::HasUrgentNews() const {
  const std::optional<int64_t> run = Run();
  if (!run) return false;
  TaskProgress progress;
  progress.Add(local_, *run);
  return (next_.first_sequence == 0 && progress.cases > 0) || FindingIds(*run) != shipped_findings_;
}

void Shipper::Ship() {
  const std::optional<int64_t> run = Run();
  if (!run) return;
  const fs::path part = fs::path(local_.path()).replace_filename("part.db");
  next_.runs = {*run};
  Selection after = next_;
  std::string findings;
  {
    const StableView view(local_);
    WriteExtract(part, local_, next_);
    TaskProgress progress;
    progress.Add(local_, *run);
    after.first_sequence = progress.cases;
    after.corpus_after = local_.QueryInt("SELECT max(id) FROM _corpus").value_or(0);
    findings = FindingIds(*run);
  }
  Publish(part, destination_ / fmt::format("{:08}.db", parts_++));
  next_ = after;
  shipped_findings_ = findings;
  DropShipped(*run);
}

void Shipper::DropShipped(int64_t run) const {
  if (next_.first_sequence == 0) return;
  // Should this file ever be merged, the results that it lacks must not pass for pruned.
  local_.Execute("REPLACE INTO _gap VALUES (?, 0, ?)", run, next_.first_sequence);
  Pacer pacer;
  do {
    pacer.Yield();
    local_.Execute("DELETE FROM _fuzzed WHERE key IN (SELECT key FROM _fuzzed WHERE key < ? LIMIT 20000)",
                   (run << kSequenceBits) + next_.first_sequence);
  } while (local_.Changes() > 0);
}

}  // namespace attnfuzz
