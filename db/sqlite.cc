#include "db/sqlite.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sqlite3.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <span>

#include "base/paths.h"
#include "db/disk.h"

namespace attnfuzz {
namespace {

constexpr double kLockSeconds = 15;
constexpr int kLockPollMs = 5, kCheckpointWaitMs = 20;

double Seconds() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// Returns whether to try again.
bool Wait(const LockPatience& patience, double start) {
  const double waited = Seconds() - start;
  if (patience ? !patience(waited) : waited >= kLockSeconds) return false;
  sqlite3_sleep(kLockPollMs);
  return true;
}

// A name such as "file:x", "a?b" or ":memory:" is a file's name like any other.
std::string UriOf(const std::string& path, Connection::Access access) {
  std::string uri = "file://";
  for (const unsigned char letter : fs::absolute(path).string()) {
    uri += std::isalnum(letter) != 0 || letter == '/' ? std::string(1, static_cast<char>(letter))
                                                      : fmt::format("%{:02x}", letter);
  }
  switch (access) {
    case Connection::Access::kReadWrite:
    case Connection::Access::kExclusive: return uri + "?mode=rw";
    case Connection::Access::kCreate: return uri + "?mode=rwc";
    case Connection::Access::kImmutable: return uri + "?mode=ro&immutable=1";
    default: return uri + "?mode=ro&vfs=unix-none";
  }
}

int OnlyReads(void*, int action, const char* name, const char* argument, const char*, const char*) {
  if (action == SQLITE_PRAGMA) {
    const std::string_view pragma = name;
    const bool describes = pragma.ends_with("_info") || pragma.ends_with("_list") || pragma.ends_with("_check");
    return argument == nullptr || describes ? SQLITE_OK : SQLITE_DENY;
  }
  return action == SQLITE_ATTACH || action == SQLITE_TRANSACTION ? SQLITE_DENY : SQLITE_OK;
}

[[noreturn]] void Throw(const std::string& path, int code, std::string_view message) {
  if (code == SQLITE_BUSY) throw DatabaseLocked("{}: database is locked by another program", path);
  if (code == SQLITE_FULL || code == SQLITE_IOERR || (code == SQLITE_CANTOPEN && FreeBytes(path) < (1 << 20)))
    throw DatabaseFull("{}: {} ({}`attnfuzz prune` works on a full disk)", path, message,
                       code == SQLITE_FULL ? "" : "the disk may be full; ");
  throw DatabaseError("{}: {}{}", path, message,
                      code == SQLITE_CANTOPEN ? " (check that its folder exists and can be written)" : "");
}

}  // namespace

Statement::Statement(const Connection& connection, sqlite3_stmt* statement)
    : connection_(&connection), statement_(statement, sqlite3_finalize) {}

void Statement::Reset() { sqlite3_reset(statement_.get()); }
void Statement::Bind(int index, std::nullptr_t) { sqlite3_bind_null(statement_.get(), index); }
void Statement::Bind(int index, int64_t value) { sqlite3_bind_int64(statement_.get(), index, value); }
void Statement::Bind(int index, double value) { sqlite3_bind_double(statement_.get(), index, value); }

void Statement::Bind(int index, std::string_view text) {
  sqlite3_bind_text64(statement_.get(), index, text.empty() ? "" : text.data(), text.size(), SQLITE_TRANSIENT,
                      SQLITE_UTF8);
}

void Statement::Bind(int index, BorrowedText borrowed) {
  sqlite3_bind_text64(statement_.get(), index, borrowed.text.data(), borrowed.text.size(), SQLITE_STATIC, SQLITE_UTF8);
}

void Statement::Bind(int index, Blob blob) {
  sqlite3_bind_blob64(statement_.get(), index, blob.bytes.data(), blob.bytes.size(), SQLITE_TRANSIENT);
}

Statement& Statement::AndRest(const Statement& row, int first) & {
  for (int column = first, end = row.ColumnCount(); column < end; ++column)
    sqlite3_bind_value(statement_.get(), column + 1, sqlite3_column_value(row.statement_.get(), column));
  return *this;
}

bool Statement::Next() {
  const int status = sqlite3_step(statement_.get());
  if (status != SQLITE_ROW && status != SQLITE_DONE) connection_->Fail();
  return status == SQLITE_ROW;
}

void Statement::Run() {
  while (Next()) {
  }
}

int Statement::ColumnCount() const { return sqlite3_column_count(statement_.get()); }
std::string Statement::ColumnName(int column) const { return sqlite3_column_name(statement_.get(), column); }
bool Statement::IsNull(int column) const { return sqlite3_column_type(statement_.get(), column) == SQLITE_NULL; }
int64_t Statement::Int(int column) const { return sqlite3_column_int64(statement_.get(), column); }
double Statement::Real(int column) const {
  return IsNull(column) ? std::nan("") : sqlite3_column_double(statement_.get(), column);
}

std::string Statement::Text(int column) const {
  const auto* text = reinterpret_cast<const char*>(sqlite3_column_text(statement_.get(), column));
  return text == nullptr ? "" : std::string(text, sqlite3_column_bytes(statement_.get(), column));
}

Value Statement::Get(int column) const {
  switch (sqlite3_column_type(statement_.get(), column)) {
    case SQLITE_INTEGER: return Int(column);
    case SQLITE_FLOAT: return Real(column);
    case SQLITE_TEXT: return Text(column);
    case SQLITE_BLOB: {
      const auto* bytes = static_cast<const unsigned char*>(sqlite3_column_blob(statement_.get(), column));
      return fmt::format("{:02x}", fmt::join(std::span(bytes, sqlite3_column_bytes(statement_.get(), column)), ""));
    }
    default: return {};
  }
}

Connection::Connection(std::string path, Access access, LockPatience patience)
    : path_(std::move(path)), access_(access), patience_(std::move(patience)), handle_(nullptr, sqlite3_close_v2) {
  sqlite3* handle = nullptr;
  constexpr int kFlags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX | SQLITE_OPEN_URI;
  const int status = sqlite3_open_v2(UriOf(path_, access).c_str(), &handle, kFlags, nullptr);
  handle_.reset(handle);
  if (status != SQLITE_OK) Fail();
  const auto on_lock = [](void* self, int tries) -> int {
    auto& connection = *static_cast<Connection*>(self);
    if (tries == 0) connection.wait_start_ = Seconds();
    return Wait(connection.patience_, connection.wait_start_);
  };
  sqlite3_busy_handler(handle, on_lock, this);
  sqlite3_db_config(handle, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, nullptr);
  const auto on_commit = [](void* self, sqlite3*, const char*, int log_pages) {
    const auto& connection = *static_cast<Connection*>(self);
    if (log_pages >= connection.max_log_pages_) connection.TryCheckpoint();  // If it fails, the next commit tries.
    return SQLITE_OK;
  };
  sqlite3_wal_hook(handle, on_commit, this);  // In place of SQLite's own checkpoints.
  if (access == Access::kUnshared || access == Access::kExclusive)
    ExecuteScript("PRAGMA locking_mode = EXCLUSIVE");  // Keeps the log's index in memory.
}

void Connection::FoldLogOnClose() const {
  sqlite3_db_config(handle_.get(), SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0, nullptr);
}

// Up to SQLite 3.51.2, a checkpoint can corrupt the file if another connection begins the log anew meanwhile. So a
// second connection of ours holds the write lock throughout. The modes that take that lock themselves would not do:
// when they cannot have it, they go on without. The checkpoint on closing is safe, since it runs only with the file to
// itself.
int Connection::TryCheckpoint() const {
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> holder(nullptr, sqlite3_close_v2);
  if (access_ != Access::kExclusive) {
    sqlite3* handle = nullptr;
    int status = sqlite3_open_v2(sqlite3_db_filename(handle_.get(), "main"), &handle, SQLITE_OPEN_READWRITE, nullptr);
    holder.reset(handle);
    if (status != SQLITE_OK) return status;
    sqlite3_db_config(handle, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, nullptr);
    sqlite3_busy_timeout(handle, kCheckpointWaitMs);
    status = sqlite3_exec(handle, "BEGIN IMMEDIATE", nullptr, nullptr, nullptr);
    if (status != SQLITE_OK) return status;
  }
  return sqlite3_wal_checkpoint_v2(handle_.get(), "main", SQLITE_CHECKPOINT_PASSIVE, nullptr, nullptr);
}

void Connection::Checkpoint() const {
  if (const int status = TryCheckpoint(); status != SQLITE_OK && status != SQLITE_BUSY)
    Throw(path_, status, sqlite3_errstr(status));
}

void Connection::LimitLog(int64_t bytes) const {
  max_log_pages_ = std::min(max_log_pages_, bytes / *QueryInt("PRAGMA page_size"));
}

void Connection::Persist(const LockPatience& patience, const std::function<void()>& step) {
  for (const double start = Seconds();;) {
    try {
      return step();
    } catch (const DatabaseLocked&) {
      if (!Wait(patience, start)) throw;
    }
  }
}

Statement Connection::Prepare(std::string_view sql) const {
  sqlite3_stmt* statement = nullptr;
  if (sqlite3_prepare_v2(handle_.get(), sql.data(), static_cast<int>(sql.size()), &statement, nullptr) != SQLITE_OK)
    Fail();
  return {*this, statement};
}

Statement Connection::Insert(const std::string& table, const std::string& columns) const {
  const std::string marks(std::ranges::count(columns, ',') + 1, '?');
  return Prepare(fmt::format("INSERT INTO {} ({}) VALUES ({})", table, columns, fmt::join(marks, ",")));
}

void Connection::ExecuteScript(const std::string& sql) const {
  if (sqlite3_exec(handle_.get(), sql.c_str(), nullptr, nullptr, nullptr) != SQLITE_OK) Fail();
}

Statement Connection::UserQuery(std::string_view sql) const {
  ExecuteScript("PRAGMA query_only = ON");
  sqlite3_set_authorizer(handle_.get(), OnlyReads, nullptr);
  const char* end = sql.data() + sql.size();
  const auto prepare = [&](const char*& text) {
    sqlite3_stmt* statement = nullptr;
    const int status = sqlite3_prepare_v2(handle_.get(), text, static_cast<int>(end - text), &statement, &text);
    if (status == SQLITE_OK) return statement;
    const std::string_view problem = sqlite3_errmsg(handle_.get());
    if (status == SQLITE_AUTH || problem.starts_with("cannot modify")) throw InputError("query is read-only");
    throw InputError("SQL error: {}", problem);
  };
  const char* text = sql.data();
  sqlite3_stmt* first = prepare(text);
  Statement statement(*this, first);
  if (first == nullptr) throw InputError("the query is empty");
  if (sqlite3_stmt_readonly(first) == 0) throw InputError("query is read-only");
  sqlite3_stmt* second = prepare(text);
  sqlite3_finalize(second);
  if (second != nullptr) throw InputError("query takes one statement");
  return statement;
}

int64_t Connection::Changes() const { return sqlite3_changes(handle_.get()); }

void Connection::Fail() const { Throw(path_, sqlite3_errcode(handle_.get()), sqlite3_errmsg(handle_.get())); }

Transaction::Transaction(const Connection& connection) : connection_(connection) {
  connection.ExecuteScript(
      "BEGIN EXCLUSIVE");  // Without a write-ahead log, IMMEDIATE would meet readers only at the end.
}

Transaction::~Transaction() {
  sqlite3* handle = connection_.handle_.get();
  if (sqlite3_get_autocommit(handle) == 0) sqlite3_exec(handle, "ROLLBACK", nullptr, nullptr, nullptr);
}

void Transaction::Commit() { connection_.ExecuteScript("COMMIT"); }

}  // namespace attnfuzz
