#include <tuple>

#include "db/finding.h"
#include "db/merge_parts.h"

namespace attnfuzz {
namespace {

// A run tries the open findings as it starts, so that is when it saw a fix. It may have seen a failure up to its end.
struct Evidence {
  double seen = 0, fixed = 0;  // Unix times. Zero for never.
};

Evidence EvidenceOf(const Connection& database, const std::string& id) {
  Statement row = database.Query(R"(
      SELECT coalesce((SELECT max(updated) FROM _sighting JOIN _run ON number = run WHERE finding = ?1), 0),
             coalesce((SELECT started FROM _finding f JOIN _run ON number = fixed_in WHERE f.id = ?1), 0))",
                                 id);
  row.Next();
  return {row.Real(0), row.Real(1)};
}

bool PrefersTheirs(const MergeJob& job, const Finding& theirs, const Finding& ours) {
  const Evidence their = EvidenceOf(job.source, ours.id), our = EvidenceOf(job.target, ours.id);
  // A reproducer that has since passed is of no use for a fault that has come back.
  if (our.fixed > 0 && their.seen > our.fixed) return true;
  if (their.fixed > 0 && our.seen > their.fixed) return false;
  const auto rank = [](const Finding& finding) { return std::tuple(finding.corner, !finding.minimal); };
  if (rank(theirs) != rank(ours)) return rank(theirs) < rank(ours);
  return theirs.c == ours.c ? their.seen >= our.seen : job.simpler(theirs.c, ours.c);
}

// `row` has the source's id, kernel, case_id and body.
void MergeBody(MergeJob& job, const Statement& row) {
  const std::string id = row.Text(0), body = row.Text(3);
  Statement ours = job.target.Query("SELECT body FROM _finding WHERE id = ?", id);
  const bool known = ours.Next();
  if (known && ours.Text(0) == body) return;
  const Finding theirs = ParseFindingBody(body);
  if (known && !PrefersTheirs(job, theirs, ParseFindingBody(ours.Text(0)))) return;
  job.target.Execute(R"(INSERT INTO _finding VALUES (?1, ?2, ?3, ?4, NULL)
                        ON CONFLICT (id) DO UPDATE SET case_id = ?3, body = ?4)",
                     id, row.Text(1), row.Int(2), body);
  job.merged.new_findings += !known;
}

}  // namespace

void MergeFindings(MergeJob& job, const RunPair& run) {
  const auto& kernels = job.selection.inheritance;
  job.target.Execute("DELETE FROM _sighting WHERE run = ?", run.ours);
  Statement row = job.source.Query(R"(
      SELECT id, kernel, case_id, body, count, fixed_in FROM _finding LEFT JOIN _sighting ON finding = id AND run = ?1
      WHERE count IS NOT NULL OR fixed_in = ?1 ORDER BY _finding.rowid)",
                                   run.theirs);
  while (row.Next()) {
    if (kernels && (!kernels->contains(row.Text(1)) || !row.IsNull(5))) continue;
    const std::string id = row.Text(0);
    MergeBody(job, row);
    if (!row.IsNull(4)) job.target.Execute("INSERT INTO _sighting VALUES (?, ?, ?)", id, run.ours, row.Int(4));
    if (!row.IsNull(5) && row.Int(5) == run.theirs &&
        EvidenceOf(job.source, id).fixed > EvidenceOf(job.target, id).fixed) {
      job.target.Execute("UPDATE _finding SET fixed_in = ? WHERE id = ?", run.ours, id);
    }
    if (!job.target.QueryInt("SELECT fixed_in FROM _finding WHERE id = ?", id)) continue;
    if (const Evidence evidence = EvidenceOf(job.target, id); evidence.seen > evidence.fixed)
      job.target.Execute("UPDATE _finding SET fixed_in = NULL WHERE id = ?", id);
  }
}

}  // namespace attnfuzz
