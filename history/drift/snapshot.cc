#include "history/drift/snapshot.h"

#include "cases/recipe/case_text.h"
#include "db/schema.h"

namespace attnfuzz {

Snapshot SnapshotReader::Read(const Entry& entry) {
  Snapshot snapshot{.entry = entry};
  Statement result = database_.Query(
      "SELECT case_id, file, " + OutcomeColumns() + " FROM _pinned WHERE entry = ? ORDER BY sequence", entry.id);
  while (result.Next()) {
    Sample& sample = snapshot.samples[result.Int(0)];
    // Of a case that ran twice, a failure is what counts.
    if (sample.outcome && IsFailure(sample.outcome->verdict)) continue;
    sample.file = result.Text(1);
    sample.outcome = ReadOutcome(result, 2);
  }
  Statement timing = database_.Query(
      "SELECT case_id, ns, calibration_ns FROM _timing WHERE entry = ? AND ns > 0 AND calibration_ns > 0", entry.id);
  while (timing.Next()) snapshot.samples[timing.Int(0)].repetitions.push_back({timing.Real(1), timing.Real(2)});
  for (auto& [id, sample] : snapshot.samples) {
    sample.c = FindCase(id);
    if (!sample.c) throw DatabaseError(database_.path() + " is damaged: it lacks the case " + IdText(id));
  }
  return snapshot;
}

std::shared_ptr<const Case> SnapshotReader::FindCase(uint64_t id) {
  std::shared_ptr<const Case>& c = cases_[id];
  if (c) return c;
  Statement row = database_.Query("SELECT line FROM _case WHERE id = ?", id);
  if (row.Next()) c = std::make_shared<const Case>(ParseCase(row.Text(0)));
  return c;
}

}  // namespace attnfuzz
