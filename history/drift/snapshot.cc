#include "history/drift/snapshot.h"

#include "cases/recipe/case_text.h"

namespace attnfuzz {

Snapshot SnapshotReader::Read(const Entry& entry) {
  Snapshot snapshot{.entry = entry};
  Statement result = database_.Query(R"(
      SELECT case_id, verdict, ratio, rms, bias, max_error, lse_error, output_hash, coalesce(ns, -1), sampled, file
      FROM _pinned WHERE entry = ? ORDER BY sequence)",
                                     entry.id);
  while (result.Next()) {
    Sample& sample = snapshot.samples[result.Int(0)];
    // Of a case that ran twice, a failure is what counts.
    if (sample.outcome && IsFailure(sample.outcome->verdict)) continue;
    const Figures figures{result.Real(2), result.Real(3), result.Real(4), result.Real(5), result.Real(6)};
    sample.outcome = Outcome{static_cast<Verdict>(result.Int(1)), figures, static_cast<uint64_t>(result.Int(7)),
                             result.Int(8), result.Int(9) != 0};
    sample.file = result.Text(10);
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
