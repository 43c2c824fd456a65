#include "db/database.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <fstream>

#include "base/paths.h"
#include "base/words.h"
#include "db/disk.h"
#include "db/moved_log.h"
#include "db/schema.h"

namespace attnfuzz {
namespace {

fs::path FolderOf(const std::string& path) { return Resolved(path).parent_path(); }

bool IsWritable(const std::string& path) {
  return access(path.c_str(), W_OK) == 0 && access(FolderOf(path).c_str(), W_OK) == 0;
}

bool IsInWalMode(const std::string& path) {
  char header[20] = {};
  std::ifstream(path, std::ios::binary).read(header, sizeof header);
  return header[19] == 2;
}

void CheckVersion(const std::string& path, int64_t version) {
  if (version <= kSchemaVersion) return;
  throw InputError("{} is from a newer release (schema version {}, and this one reads {}); upgrade attnfuzz", path,
                   version, kSchemaVersion);
}

[[noreturn]] void RefuseForeign(const std::string& path) {
  throw InputError("{} is not an attnfuzz database; name another file with --db", path);
}

// Some network file systems are mounted without locks, which SQLite would take for a lock that is never released.
void RequireLocks(const std::string& path) {
  const int file = open(fs::exists(path) ? path.c_str() : FolderOf(path).c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return;  // Opening the database will say why.
  flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
  const int error = fcntl(file, F_GETLK, &lock) == 0 ? 0 : errno;
  close(file);
  if (error != ENOLCK && error != ENOSYS && error != EOPNOTSUPP) return;
  throw InputError("{} is on a network file system without file locks ({}); name a file on a local disk with --db",
                   path, std::strerror(error));
}

// For a file that was made on a local disk and then moved to a network. Under an exclusive lock, SQLite reads the log
// without shared memory.
void LeaveWalMode(const std::string& path, const LockPatience& patience) {
  try {
    // Two that waited with the file open would wait for each other.
    Connection::Persist(patience, [&] {
      if (!IsInWalMode(path)) return;
      const Connection connection(path, Connection::Access::kExclusive, [](double) { return false; });
      CheckVersion(path, *connection.QueryInt("PRAGMA user_version"));
      connection.FoldLogOnClose();
      connection.ExecuteScript("PRAGMA journal_mode = DELETE");
    });
  } catch (const DatabaseLocked&) {
    throw DatabaseLocked(
        "{} is on a network file system, and another program has it open in WAL mode, which "
        "cannot be shared over a network",
        path);
  }
}

// Checks the file, and readies it for where it lies.
Connection::Access PrepareFile(const std::string& path, Database::Mode mode, const LockPatience& patience) {
  using enum Connection::Access;
  const bool exists = Database::Exists(path);
  if (!exists && mode != Database::kCreate)
    throw InputError("there is no database at {}; run `attnfuzz fuzz` first, or name one with --db", path);
  if (mode == Database::kAlone) return kExclusive;
  if (MovedLog::Exists(path))
    throw DatabaseFull("{} is being pruned on a full disk, or that was cut short; `attnfuzz prune` finishes it", path);
  if (exists && !IsWritable(path)) {
    if (mode == Database::kCreate) throw InputError("{} or its folder is read-only; name another file with --db", path);
    // A reader in WAL mode would make these two files, unless a writer has.
    const auto has = [&](const char* suffix) { return fs::exists(Resolved(path) += suffix); };
    return !IsInWalMode(path)                  ? kReadWrite
           : !has("-wal")                      ? kImmutable
           : has("-shm") && !IsOnNetwork(path) ? kReadWrite
                                               : kUnshared;
  }
  if (IsOnNetwork(path)) {
    RequireLocks(path);
    LeaveWalMode(path, patience);
  }
  return mode == Database::kCreate ? kCreate : kReadWrite;
}

}  // namespace

// Reads the header itself, since SQLite may write to a file that it opens. Closing that descriptor drops this process's
// locks on the file, so a process never opens a database that it already has open.
bool Database::Exists(const std::string& path) {
  std::error_code error;
  if (path.empty()) throw InputError("--db needs a file's name");
  if (!fs::exists(path, error)) return false;
  if (!fs::is_regular_file(path, error)) RefuseForeign(path);
  if (fs::file_size(path, error) == 0) return false;
  char header[72] = {};
  std::ifstream file(path, std::ios::binary);
  if (!file) throw InputError("cannot read {}", path);
  file.read(header, sizeof header);
  const auto word = [&](int offset) {
    int64_t value = 0;
    for (int n = 0; n < 4; ++n) value = value << 8 | static_cast<unsigned char>(header[offset + n]);
    return value;
  };
  if (std::string_view(header, 15) != "SQLite format 3" || word(68) != kApplicationId) RefuseForeign(path);
  CheckVersion(path, word(60));
  return true;
}

Database::Database(const std::string& path, Mode mode, const LockPatience& patience, int page_bytes)
    : Connection(path, PrepareFile(path, mode, patience), patience) {
  const int64_t version = *QueryInt("PRAGMA user_version");
  if (version == 0) ExecuteScript(fmt::format("PRAGMA page_size = {}", page_bytes));
  // So that prune can give space back. Preparing it is enough, and running it would write a header that is not ours.
  if (version == 0) Query("PRAGMA auto_vacuum = INCREMENTAL");
  if (version == 0 || (version < kSchemaVersion && mode == kCreate)) {
    if (version > 0) MarkDeadRuns();
    UpgradeSchema(*this);
  }
  CheckVersion(path, *QueryInt("PRAGMA user_version"));  // The header's may be older than that in the log.
  ShowAsPresentSchema(*this);
  if (IsWritable(path)) FoldLogOnClose();
  if (mode == kCreate && !IsOnNetwork(path)) {  // Its users must share memory, which machines on a network cannot.
    Persist(patience, [&] { ExecuteScript("PRAGMA journal_mode = WAL"); });
    ExecuteScript("PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 67108864");
  }
}

int64_t Database::Bytes() const { return *QueryInt("PRAGMA page_count") * *QueryInt("PRAGMA page_size"); }

int64_t Database::SpareBytes() const { return *QueryInt("PRAGMA freelist_count") * *QueryInt("PRAGMA page_size"); }

void Database::MarkDeadRuns() const {
  std::vector<int64_t> dead;
  for (Statement run = Query("SELECT number, process FROM _run WHERE status = 'running' AND host = ?", HostName());
       run.Next();) {
    if (ProcessIdentity(std::atoi(run.Text(1).c_str())) != run.Text(1)) dead.push_back(run.Int(0));
  }
  if (!IsWritable(path())) return;
  for (const int64_t number : dead)
    Execute("UPDATE _run SET status = 'interrupted' WHERE number = ? AND status = 'running'", number);
}

std::string HostName() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

std::string ProcessIdentity(int pid) {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line);
  // After the name come the state and, as the 20th field, the start time.
  const std::vector<std::string> fields = Split(line.substr(line.rfind(')') + 1), " ");
  return fields.size() < 20 || fields[0] == "Z" ? "" : fmt::format("{} {}", pid, fields[19]);
}

double UnixTime() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

}  // namespace attnfuzz
