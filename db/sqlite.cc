#include "db/sqlite.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sqlite3.h>

#include <cmath>
#include <span>

namespace attnfuzz {
namespace {

constexpr int kLockWaitMs = 15'000;

int OnlyReads(void*, int action, const char* name, const char* argument, const char*, const char*) {
  if (action == SQLITE_PRAGMA) {
    const std::string_view pragma = name;
    const bool describes = pragma.ends_with("_info") || pragma.ends_with("_list") || pragma.ends_with("_check");
    return argument == nullptr || describes ? SQLITE_OK : SQLITE_DENY;
  }
  return action == SQLITE_ATTACH || action == SQLITE_TRANSACTION ? SQLITE_DENY : SQLITE_OK;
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

Connection::Connection(std::string path, bool create) : path_(std::move(path)), handle_(nullptr, sqlite3_close_v2) {
  // A name such as "file:x" or ":memory:" is a file's name like any other.
  const std::string file = path_.starts_with('/') ? path_ : "./" + path_;
  sqlite3* handle = nullptr;
  const int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX | (create ? SQLITE_OPEN_CREATE : 0);
  const int status = sqlite3_open_v2(file.c_str(), &handle, flags, nullptr);
  handle_.reset(handle);
  if (status != SQLITE_OK) Fail();
  sqlite3_busy_timeout(handle, kLockWaitMs);
}

Statement Connection::Prepare(std::string_view sql, const char** rest) const {
  sqlite3_stmt* statement = nullptr;
  if (sqlite3_prepare_v2(handle_.get(), sql.data(), static_cast<int>(sql.size()), &statement, rest) != SQLITE_OK)
    Fail();
  return {*this, statement};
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
    throw InputError(fmt::format("SQL error: {}", problem));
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
bool Connection::InTransaction() const { return sqlite3_get_autocommit(handle_.get()) == 0; }

void Connection::Fail() const {
  const int code = sqlite3_errcode(handle_.get());
  const char* hint = code == SQLITE_BUSY       ? " (another program has held its write lock for 15 s)"
                     : code == SQLITE_CANTOPEN ? " (check that its folder exists and can be written)"
                     : code == SQLITE_IOERR    ? " (the disk may be full)"
                                               : "";
  throw DatabaseError(fmt::format("{}: {}{}", path_, sqlite3_errmsg(handle_.get()), hint));
}

Transaction::Transaction(const Connection& connection) : connection_(connection) {
  connection.ExecuteScript("BEGIN IMMEDIATE");
}

Transaction::~Transaction() {
  if (connection_.InTransaction()) sqlite3_exec(connection_.handle_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
}

void Transaction::Commit() { connection_.ExecuteScript("COMMIT"); }

}  // namespace attnfuzz
