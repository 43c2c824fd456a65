// A thin owner of SQLite's handles. Values are always bound, never pasted into SQL.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/errors.h"

struct sqlite3;
struct sqlite3_stmt;

namespace attnfuzz {

// The database cannot be used: it is locked, full or damaged, or the SQL is wrong.
struct DatabaseError : InputError {
  using InputError::InputError;
};

// Another program holds a lock. The transaction changed nothing, and can be tried again.
struct DatabaseLocked : DatabaseError {
  using DatabaseError::DatabaseError;
};

// The disk is full, or may be: SQLite reports a quota as any other failure to write.
struct DatabaseFull : DatabaseError {
  using DatabaseError::DatabaseError;
};

// Says whether to go on waiting for a lock after this many seconds. An empty one waits for 15 s.
using LockPatience = std::function<bool(double seconds)>;

using Value = std::variant<std::monostate, int64_t, double, std::string>;

struct Blob {
  std::string_view bytes;
};

// Is not copied, and so must last until the statement has run.
struct BorrowedText {
  std::string_view text;
};

class Connection;

class Statement {
 public:
  Statement(const Connection& connection, sqlite3_stmt* statement);

  // Starts over with these values. NaN, an empty optional and nullptr are NULL.
  template <typename... Values>
  Statement& With(const Values&... values) & {
    Reset();
    bound_ = 0;
    return And(values...);
  }

  // Gives the next parameters these values.
  template <typename... Values>
  Statement& And(const Values&... values) & {
    (Bind(++bound_, values), ...);
    return *this;
  }

  // After With: gives the parameters from `first + 1` on the values of the columns of `row` from `first` on.
  Statement& AndRest(const Statement& row, int first) &;

  // Moves to the next row. False after the last.
  bool Next();

  // Runs to the end.
  void Run();

  int ColumnCount() const;
  std::string ColumnName(int column) const;
  bool IsNull(int column) const;
  int64_t Int(int column) const;
  double Real(int column) const;       // NaN for NULL.
  std::string Text(int column) const;  // Or the bytes of a blob.
  Value Get(int column) const;         // A blob comes as hex digits.

 private:
  void Reset();
  void Bind(int index, std::nullptr_t);
  void Bind(int index, int64_t value);
  void Bind(int index, int value) { Bind(index, int64_t{value}); }
  void Bind(int index, uint64_t bits) { Bind(index, static_cast<int64_t>(bits)); }
  void Bind(int index, double value);
  void Bind(int index, std::string_view text);
  void Bind(int index, BorrowedText borrowed);
  void Bind(int index, Blob blob);
  template <typename T>
  void Bind(int index, const std::optional<T>& value) {
    value ? Bind(index, *value) : Bind(index, nullptr);
  }

  const Connection* connection_;
  int bound_ = 0;
  std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> statement_;
};

class Connection {
 public:
  enum class Access {
    kReadWrite,  // Or only reading, if that is all that the file permits.
    kCreate,
    kExclusive,  // Keeps every other program out, and so needs no shared memory.
    kImmutable,  // Reads the main file alone, without locks, and makes no file beside it.
    kUnshared,   // Reads its write-ahead log too, likewise.
  };

  // Closing leaves a write-ahead log as it is, until FoldLogOnClose.
  Connection(std::string path, Access access, LockPatience patience = {});
  Connection(const Connection&) = delete;

  const std::string& path() const { return path_; }

  template <typename... Values>
  Statement Query(std::string_view sql, const Values&... values) const {
    Statement statement = Prepare(sql);
    statement.With(values...);
    return statement;
  }

  template <typename... Values>
  void Execute(std::string_view sql, const Values&... values) const {
    Query(sql, values...).Run();
  }

  // The first column of the first row.
  template <typename... Values>
  std::optional<int64_t> QueryInt(std::string_view sql, const Values&... values) const {
    Statement statement = Query(sql, values...);
    return statement.Next() && !statement.IsNull(0) ? std::optional(statement.Int(0)) : std::nullopt;
  }

  // The first column of every row.
  template <typename... Values>
  std::vector<std::string> QueryTexts(std::string_view sql, const Values&... values) const {
    std::vector<std::string> texts;
    for (Statement row = Query(sql, values...); row.Next();) texts.push_back(row.Text(0));
    return texts;
  }

  // An INSERT with a parameter for each of the columns, which commas separate.
  Statement Insert(const std::string& table, const std::string& columns) const;

  // Any number of statements, with nothing to bind.
  void ExecuteScript(const std::string& sql) const;

  // One statement of a user's, which may only read.
  Statement UserQuery(std::string_view sql) const;

  int64_t Changes() const;

  void FoldLogOnClose() const;

  // Copies the write-ahead log into the file, unless another program is writing. A commit does that too once the log
  // has 1,000 pages, or the less that LimitLog asks for.
  void Checkpoint() const;
  void LimitLog(int64_t bytes) const;

  // For the steps at which SQLite reports a lock without waiting: runs `step` again for as long as patience lasts.
  static void Persist(const LockPatience& patience, const std::function<void()>& step);

  [[noreturn]] void Fail() const;

 private:
  friend class Transaction;
  Statement Prepare(std::string_view sql) const;

  int TryCheckpoint() const;

  std::string path_;
  Access access_;
  mutable int64_t max_log_pages_ = 1000;
  LockPatience patience_;
  double wait_start_ = 0;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_;
};

// Takes the write lock at once, and rolls back unless committed.
class Transaction {
 public:
  explicit Transaction(const Connection& connection);
  Transaction(const Transaction&) = delete;
  ~Transaction();

  void Commit();

 private:
  const Connection& connection_;
};

}  // namespace attnfuzz
