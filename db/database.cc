#include "db/database.h"

#include <fmt/format.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>

#include "cases/words.h"
#include "oracles/verdict.h"

namespace attnfuzz {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kApplicationId = 0x6174667A;  // "atfz"
constexpr int64_t kSchemaVersion = 1;
constexpr char kSchema[] =
#include "db/schema.inc"
    ;

// A write-ahead log needs memory shared by all its users, which machines on a network do not have.
bool IsOnNetwork(const std::string& path) {
  constexpr uint32_t kTypes[] = {0x6969 /* NFS */,        0xFF534D42 /* CIFS */, 0xFE534D42 /* SMB2 */,
                                 0x0BD00BD0 /* Lustre */, 0x47504653 /* GPFS */, 0x00C36400 /* Ceph */,
                                 0x19830326 /* BeeGFS */, 0x65735546 /* FUSE */, 0x01021997 /* 9P */};
  struct statfs system = {};
  return statfs(path.c_str(), &system) == 0 && std::ranges::count(kTypes, static_cast<uint32_t>(system.f_type)) > 0;
}

void CheckVersion(const std::string& path, int64_t version) {
  if (version <= kSchemaVersion) return;
  throw InputError(
      fmt::format("{} is from a newer release (schema version {}, and this one reads {}); upgrade attnfuzz", path,
                  version, kSchemaVersion));
}

[[noreturn]] void RefuseForeign(const std::string& path) {
  throw InputError(fmt::format("{} is not an attnfuzz database; name another file with --db", path));
}

const std::string& Checked(const std::string& path, Database::Mode mode) {
  if (!Database::Exists(path) && mode == Database::kExisting) {
    throw InputError(fmt::format("there is no database at {}; run `attnfuzz fuzz` first, or name one with --db", path));
  }
  return path;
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
  if (!file) throw InputError(fmt::format("cannot read {}", path));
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

Database::Database(const std::string& path, Mode mode) : Connection(Checked(path, mode), mode == kCreate) {
  if (QueryInt("PRAGMA user_version") == 0) {
    Transaction transaction(*this);
    if (QueryInt("PRAGMA user_version") == 0) {  // Unless another process was quicker.
      ExecuteScript(fmt::format("PRAGMA application_id = {}; PRAGMA user_version = {}; {}", kApplicationId,
                                kSchemaVersion, kSchema));
      for (int verdict = 0; verdict < kVerdictCount; ++verdict) {
        Execute("INSERT INTO _verdict VALUES (?, ?)", verdict, Name(static_cast<Verdict>(verdict)));
      }
    }
    transaction.Commit();
  }
  CheckVersion(path, *QueryInt("PRAGMA user_version"));
  if (mode == kCreate && !IsOnNetwork(path)) {
    ExecuteScript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 67108864");
  }
}

void Database::MarkDeadRuns() const {
  std::vector<int64_t> dead;
  for (Statement run = Query("SELECT number, process FROM _run WHERE status = 'running' AND host = ?", HostName());
       run.Next();) {
    if (ProcessIdentity(std::atoi(run.Text(1).c_str())) != run.Text(1)) dead.push_back(run.Int(0));
  }
  if (access(path().c_str(), W_OK) != 0) return;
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
