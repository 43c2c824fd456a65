#include "db/recordings.h"

#include "cases/recipe/case_text.h"
#include "recordings/shelf.h"

namespace attnfuzz {

void NoteRecording(const Connection& database, uint64_t hash) {
  database.Execute(
      "INSERT INTO _recording VALUES (?1, ?2, NULL) ON CONFLICT (id) DO UPDATE SET path = ?2 WHERE path != ?2",
      IdText(hash), ShelvedPath(hash));
}

void KeepRecordings(const Connection& database, const Case& c) {
  for (const uint64_t hash : RecordingsOf(c)) {
    const std::string id = IdText(hash);
    if (database.QueryInt("SELECT 1 FROM _recording WHERE id = ? AND typeof(data) = 'blob'", id)) continue;
    NoteRecording(database, hash);
    if (ShelfProblem(hash)) continue;  // The finding is worth saving without it. Whoever reruns it learns the problem.
    if (const std::optional<std::string> bytes = ShelvedBytes(hash))
      database.Execute("UPDATE _recording SET data = ? WHERE id = ?", Blob{*bytes}, id);
  }
}

void DropUnusedRecordings(const Connection& database) {
  database.Execute(R"(UPDATE _recording SET data = NULL
                      WHERE typeof(data) = 'blob' AND NOT EXISTS (SELECT 1 FROM _finding WHERE instr(body, _recording.id)))");
}

std::optional<std::string> FetchRecordings(const Connection& database, const Case& c) {
  for (const uint64_t hash : RecordingsOf(c)) {
    if (!ShelfProblem(hash)) continue;
    if (Statement row = database.Query("SELECT path, data FROM _recording WHERE id = ?", IdText(hash)); row.Next()) {
      ShelvePath(hash, row.Text(0));
      ShelveBytes(hash, row.Text(1));
    }
    if (auto problem = ShelfProblem(hash)) return problem;
  }
  return std::nullopt;
}

int64_t MergeRecordings(const Connection& target, const Connection& source) {
  int64_t changes = 0;
  for (Statement row = source.Query("SELECT id, path, typeof(data) = 'blob' FROM _recording"); row.Next();) {
    const std::string id = row.Text(0);
    target.Execute("INSERT OR IGNORE INTO _recording VALUES (?, ?, NULL)", id, row.Text(1));
    changes += target.Changes();
    const bool lacked = row.Int(2) != 0 && target.QueryInt(R"(
        SELECT 1 FROM _recording WHERE id = ?1 AND typeof(data) = 'null'
                                   AND EXISTS (SELECT 1 FROM _finding WHERE instr(body, ?1)))",
                                                           id);
    if (!lacked) continue;
    Statement data = source.Query("SELECT data FROM _recording WHERE id = ?", id);
    data.Next();
    target.Execute("UPDATE _recording SET data = ? WHERE id = ?", Blob{data.Text(0)}, id);
    ++changes;
  }
  return changes;
}

}  // namespace attnfuzz
