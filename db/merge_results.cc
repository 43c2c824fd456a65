#include <algorithm>
#include <charconv>
#include <stdexcept>
#include <unordered_map>
#include <utility>
#include <vector>

#include "db/merge_parts.h"
#include "db/sampler.h"
#include "db/schema.h"

namespace attnfuzz {
namespace {

constexpr int64_t kEnd = int64_t{1} << kSequenceBits;

// Sequence numbers from `first` up to, and not including, `past`.
struct Span {
  int64_t first, past;
  bool operator==(const Span&) const = default;
};
using Spans = std::vector<Span>;  // In order, and apart.

Spans Intersect(const Spans& a, const Spans& b) {
  Spans both;
  for (const Span& x : a) {
    for (const Span& y : b) {
      const Span shared{std::max(x.first, y.first), std::min(x.past, y.past)};
      if (shared.first < shared.past) both.push_back(shared);
    }
  }
  return both;
}

Spans Complement(const Spans& spans) {
  Spans rest;
  int64_t at = 0;
  for (const Span& span : spans) {
    if (at < span.first) rest.push_back({at, span.first});
    at = span.past;
  }
  if (at < kEnd) rest.push_back({at, kEnd});
  return rest;
}

Spans GapsOf(const Connection& database, int64_t run) {
  Spans gaps;
  for (Statement gap = database.Query("SELECT first, past FROM _gap WHERE run = ? ORDER BY first", run); gap.Next();)
    gaps.push_back({gap.Int(0), gap.Int(1)});
  return gaps;
}

// Turns the source's lists of term ids into the target's.
class TermMap {
 public:
  explicit TermMap(const MergeJob& job)
      : target_(job.target),
        read_(job.source.Query("SELECT text FROM _term WHERE id = ?")),
        find_(job.target.Query("SELECT id FROM _term WHERE text = ?")) {}

  // Valid until the next call.
  std::optional<std::string_view> Translate(std::string_view list) {
    list_.clear();
    for (const char *at = list.data(), *end = at + list.size(); at < end;) {
      int64_t id = 0;
      const auto [next, error] = std::from_chars(at, end, id);
      if (error != std::errc()) throw std::runtime_error("a result's terms cannot be read");
      list_.append(list_.empty() ? "" : ",").append(Ours(id));
      at = next + 1;
    }
    return list_.empty() ? std::nullopt : std::optional<std::string_view>(list_);
  }

 private:
  const std::string& Ours(int64_t theirs) {
    const auto [known, added] = ids_.try_emplace(theirs);
    if (!added) return known->second;
    if (!read_.With(theirs).Next()) throw std::runtime_error("a result has a term that is missing");
    const std::string text = read_.Text(0);
    if (find_.With(text).Next()) return known->second = find_.Text(0);
    target_.Execute("INSERT INTO _term (text) VALUES (?)", text);
    return known->second = std::to_string(*target_.QueryInt("SELECT last_insert_rowid()"));
  }

  const Database& target_;
  Statement read_, find_;
  std::unordered_map<int64_t, std::string> ids_;
  std::string list_;
};

void CopyFuzzed(MergeJob& job, const RunPair& run, Span span) {
  const std::string columns = kFuzzedColumns + OutcomeColumns();
  const int64_t theirs = run.theirs << kSequenceBits, ours = run.ours << kSequenceBits;
  Statement row = job.source.Query("SELECT " + columns + " FROM _fuzzed WHERE key >= ? AND key < ?",
                                   theirs + span.first, theirs + span.past);
  Statement insert = job.target.Insert("_fuzzed", columns);
  TermMap terms(job);
  for (int64_t next = span.first; row.Next(); ++job.merged.results) {
    const int64_t sequence = row.Int(0) - theirs;
    if (sequence < std::exchange(next, sequence + 1)) throw std::runtime_error("its results are out of order");
    insert.With(ours + sequence, run.entries.at(row.Int(1)), terms.Translate(row.Text(2))).AndRest(row, 3).Run();
  }
}

// Copies rows that begin with an entry and name a case in `case_column`, and those cases. Returns how many were new.
int64_t CopyWithCases(MergeJob& job, Statement row, int64_t entry, int case_column, Statement insert) {
  if (!row.Next()) return 0;
  Statement read_case = job.source.Query("SELECT * FROM _case WHERE id = ?");
  Statement insert_case = job.target.Query("INSERT OR IGNORE INTO _case VALUES (?,?,?,?,?,?,?,?,?,?,?,?)");
  int64_t added = 0;
  do {
    const int64_t id = row.Int(case_column);
    if (!read_case.With(id).Next()) throw std::runtime_error("a result has a case that is missing");
    insert_case.With(id).AndRest(read_case, 1).Run();
    insert.With(entry).AndRest(row, 1).Run();
    added += job.target.Changes();
  } while (row.Next());
  return added;
}

}  // namespace

void MergeResults(MergeJob& job, const RunPair& run) {
  const Spans gaps = GapsOf(job.target, run.ours);
  const Spans lacked = Complement(Intersect(Complement(gaps), {{0, run.our_cases}}));
  const Spans offered =
      Intersect(Complement(GapsOf(job.source, run.theirs)), {{job.selection.first_sequence, run.their_cases}});
  for (const Span& span : Intersect(lacked, offered)) {
    CopyFuzzed(job, run, span);
    for (const auto& [theirs, ours] : run.entries) {
      const std::string columns = kPinnedColumns + OutcomeColumns();
      Statement rows =
          job.source.Query("SELECT " + columns + " FROM _pinned WHERE entry = ? AND sequence >= ? AND sequence < ?",
                           theirs, span.first, span.past);
      job.merged.results += CopyWithCases(job, std::move(rows), ours, 2, job.target.Insert("_pinned", columns));
    }
  }
  const Spans left = Intersect(Intersect(lacked, Complement(offered)), {{0, std::max(run.our_cases, run.their_cases)}});
  if (left != gaps) {
    job.target.Execute("DELETE FROM _gap WHERE run = ?", run.ours);
    for (const Span& gap : left) job.target.Execute("INSERT INTO _gap VALUES (?, ?, ?)", run.ours, gap.first, gap.past);
  }
  if (job.selection.first_sequence == Selection::kNoResults) return;
  for (const auto& [theirs, ours] : run.entries) {
    job.merged.other_rows += CopyWithCases(job, job.source.Query("SELECT * FROM _timing WHERE entry = ?", theirs), ours,
                                           1, job.target.Query("INSERT OR IGNORE INTO _timing VALUES (?,?,?,?,?,?)"));
  }
}

}  // namespace attnfuzz
