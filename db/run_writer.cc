#include "db/run_writer.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "cases/recipe/case_text.h"
#include "db/combinations.h"
#include "db/corpus.h"
#include "db/recordings.h"
#include "db/schema.h"
#include "recordings/shelf.h"

namespace attnfuzz {
namespace {

constexpr double kFlushSeconds = 0.5;
constexpr double kThinSeconds = 0.1, kLastThinSeconds = 2;  // That a flush may spend beyond its need.
constexpr size_t kFlushRows = 1 << 15;                      // More would outgrow the processor's cache.
constexpr size_t kCachedTerms = 1 << 15;
constexpr int kPlacesForTerm = 8;

std::optional<BorrowedText> UnlessEmpty(std::string_view text) {
  return text.empty() ? std::nullopt : std::optional(BorrowedText{text});
}

bool HasGradients(const Figures& figures) {
  return std::ranges::any_of(kGradients, [&](const Output& output) {
    const OutputFigures& own = figures[output.id];
    return !std::isnan(own.ratio) || !std::isnan(own.rms) || !std::isnan(own.bias) || !std::isnan(own.max_error);
  });
}

}  // namespace

int64_t Totals::Cases() const { return std::accumulate(counts.begin(), counts.end(), int64_t{0}); }
int64_t Totals::Failed() const {
  return Cases() - Count(Verdict::kPass) - Count(Verdict::kUndecided) - Count(Verdict::kRefused);
}

RunWriter::RunWriter(const Database& database, const RunInfo& info, const std::vector<EntryInfo>& entries)
    : database_(database), last_flush_(UnixTime()) {
  std::random_device entropy;
  id_ =
      fmt::format("{:x}{:03x}{:08x}", 10 + entropy() % 6, entropy() % 0x1000, entropy());  // Never looks like a number.
  database.MarkDeadRuns();
  Transaction transaction(database);
  database.Execute("INSERT INTO _run VALUES (NULL, ?, ?, ?3, ?3, 'running', ?4, ?, ?, ?, ?, ?)", id_, info.command,
                   last_flush_, info.seed, info.jobs, HostName(), ProcessIdentity(getpid()), info.machine,
                   info.version);
  number_ = *database.QueryInt("SELECT last_insert_rowid()");
  for (const EntryInfo& entry : entries) {
    database.Execute(
        R"(INSERT INTO _entry (run, kernel, commit_id, repo, subject, device, threads, allow, versions, settings)
                        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?))",
        number_, entry.kernel, entry.commit_id, entry.repo, entry.subject, entry.device, entry.threads, entry.allow,
        entry.versions, entry.settings);
    entries_.push_back({*database.QueryInt("SELECT last_insert_rowid()"), entry.kernel});
  }
  sampler_.emplace(database, number_, entries.size(), info.room);
  for (Entry& entry : entries_)
    entry.max_corpus = CorpusLimit(database, entry.kernel, sampler_->room() / 4 / std::ssize(entries_));
  transaction.Commit();
}

void RunWriter::Add(const Row& row) {
  Totals& totals = entries_[row.entry].totals;
  const int verdict = static_cast<int>(row.outcome.verdict);
  ++totals.counts[verdict];
  totals.max_ratios[verdict] = std::max(totals.max_ratios[verdict], row.outcome.figures.ratio);
  rows_.push_back(row);
}

void RunWriter::AddFuzzed(size_t entry, const CaseRow::Plain& plain, std::string_view members, const Outcome& outcome) {
  sampler_->Add({entry, sequence_ + std::ssize(rows_), plain.id, outcome.verdict, outcome.figures.ratio,
                 kResultBytes + std::ssize(members) / 2});
  texts_ += members;
  Add({entry, plain, outcome, members.size(), Row::kFuzzed});
}

void RunWriter::AddToCorpus(size_t entry, std::string line) {
  std::deque<std::string>& lines = entries_[entry].corpus;
  lines.push_back(std::move(line));
  if (std::ssize(lines) > entries_[entry].max_corpus) lines.pop_front();
}

void RunWriter::AddPinned(size_t entry, const Case& c, const Outcome& outcome) {
  for (const uint64_t hash : RecordingsOf(c)) recordings_.insert(hash);
  const std::string line = CaseLine(c);
  texts_ += line;
  Add({entry, CaseRow::Of(c).plain, outcome, line.size(), Row::kPinned, line.size()});
}

void RunWriter::AddJudged(size_t entry, const Case& shape, uint64_t content, const std::string& file,
                          const Outcome& outcome) {
  const std::string line = CaseLine(shape);
  texts_ += line + file;
  Row row{entry, CaseRow::Of(shape).plain, outcome, line.size() + file.size(), Row::kJudged, line.size()};
  row.plain.id = content;
  Add(row);
}

void RunWriter::SetSuite(const std::vector<Case>& cases) {
  std::set<uint64_t> ids;
  for (const Case& c : cases) ids.insert(CaseId(c));
  uint64_t hash = 0;
  for (const uint64_t id : ids) hash = HashBytes(&id, sizeof id, hash);
  suite_ = cases;
  suite_id_ = IdText(hash);
}

void RunWriter::MarkFixed(const std::string& finding_id) {
  if (ever_fixed_.insert(finding_id).second) fixed_.push_back(finding_id);
}

int64_t RunWriter::TermId(std::string_view text) {
  if (terms_.empty()) terms_.resize(kCachedTerms);
  const uint64_t hash = HashBytes(text.data(), text.size());
  size_t at = hash % kCachedTerms;
  for (int tries = 0; tries < kPlacesForTerm && terms_[at].first != hash && terms_[at].first != 0; ++tries)
    at = (at + 1) % kCachedTerms;
  if (terms_[at].first != hash) {
    database_.Execute("INSERT OR IGNORE INTO _term (text) VALUES (?)", text);
    terms_[at] = {hash, *database_.QueryInt("SELECT id FROM _term WHERE text = ?", text)};
  }
  return terms_[at].second;
}

void RunWriter::WriteRows() {
  Statement fuzzed = database_.Insert("_fuzzed", kFuzzedColumns + OutcomeColumns());
  Statement forward = database_.Insert("_fuzzed", kFuzzedColumns + OutcomeColumns(false));
  Statement known = database_.Query("INSERT OR IGNORE INTO _case VALUES (?,?, ?,?,?,?,?,?,?,?,?,?)");
  Statement pinned = database_.Insert("_pinned", kPinnedColumns + OutcomeColumns());
  for (const uint64_t hash : recordings_) NoteRecording(database_, hash);
  const auto add_case = [&](const CaseRow::Plain& c, std::string_view line) {
    known
        .With(c.id, line, c.dtype, c.batch, c.q_heads, c.kv_heads, c.q_len, c.kv_len, c.head_dim, c.causal, c.scale,
              c.seed)
        .Run();
  };
  for (const Case& c : suite_) add_case(CaseRow::Of(c).plain, CaseLine(c));
  std::string terms;
  const std::vector<int64_t> kept = sampler_->Kept();
  auto next_kept = kept.begin();
  int64_t next = sequence_;
  std::string_view texts = texts_;
  for (const Row& row : rows_) {
    const CaseRow::Plain& c = row.plain;
    const int64_t entry = entries_[row.entry].id, sequence = next++;
    std::string_view text = texts.substr(0, row.text_size);
    texts.remove_prefix(row.text_size);
    if (row.kind != Row::kFuzzed) {
      add_case(c, text.substr(0, row.line_size));
      const auto file = row.kind == Row::kJudged ? std::optional(text.substr(row.line_size)) : std::nullopt;
      BindOutcome(pinned.With(entry, sequence, c.id, file), row.outcome).Run();
      continue;
    }
    if (next_kept == kept.end() || *next_kept != sequence) continue;
    ++next_kept;
    terms.clear();
    for (size_t end = 0; (end = text.find('\n')) != std::string_view::npos; text.remove_prefix(end + 1)) {
      if (!terms.empty()) terms.push_back(',');
      const fmt::format_int id(TermId(text.substr(0, end)));
      terms.append(id.data(), id.size());
    }
    const bool has_gradients = HasGradients(row.outcome.figures);  // Each column that is left out saves time.
    Statement& insert = has_gradients ? fuzzed : forward;
    insert.With(number_ << kSequenceBits | sequence, entry, UnlessEmpty(terms), UnlessEmpty(text), c.id, c.dtype,
                c.batch, c.q_heads, c.kv_heads, c.q_len, c.kv_len, c.head_dim, c.causal, c.scale, c.seed);
    BindOutcome(insert, row.outcome, has_gradients).Run();
  }
}

void RunWriter::WriteFindings() {
  for (const std::string& id : fixed_) database_.Execute("UPDATE _finding SET fixed_in = ? WHERE id = ?", number_, id);
  if (!findings_) return;
  const std::vector<std::string> earlier = database_.QueryTexts("SELECT finding FROM _sighting WHERE run = ?", number_);
  database_.Execute("DELETE FROM _sighting WHERE run = ?", number_);
  for (const Finding& finding : *findings_) {
    database_.Execute(R"(INSERT INTO _finding VALUES (?, ?, ?, ?, NULL)
                         ON CONFLICT (id) DO UPDATE SET case_id = excluded.case_id, body = excluded.body, fixed_in = NULL)",
                      finding.id, finding.kernel, CaseId(finding.c), FindingBody(finding));
    database_.Execute(
        "INSERT INTO _sighting VALUES (?, ?, ?) ON CONFLICT (finding, run) DO UPDATE SET count = count + ?3",
        finding.id, number_, finding.count);
    KeepRecordings(database_, finding.c);
  }
  for (const std::string& id : earlier)
    database_.Execute("DELETE FROM _finding WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM _sighting WHERE finding = ?1)",
                      id);
  DropUnusedRecordings(database_);
}

void RunWriter::WriteTotals() {
  for (const Entry& entry : entries_) {
    database_.Execute(R"(
        UPDATE _entry SET skipped = ?, covered = json_patch(?, json_object(
            'suite', ?, 'one_in', nullif(?, 1), 'failures_one_in', nullif(?, 1))) WHERE id = ?)",
                      entry.totals.skipped, entry.covered, suite_id_, sampling().one_in, sampling().failures_one_in,
                      entry.id);
    for (int verdict = 0; verdict < kVerdictCount; ++verdict) {
      if (entry.totals.counts[verdict] == 0) continue;
      database_.Execute("REPLACE INTO _total VALUES (?, ?, ?, ?)", entry.id, verdict, entry.totals.counts[verdict],
                        entry.totals.max_ratios[verdict]);
    }
  }
}

void RunWriter::WriteCorpus() {
  Statement learn = database_.Query("REPLACE INTO _corpus (kernel, line) VALUES (?, ?)");
  for (const Entry& entry : entries_) {
    for (const std::string& line : entry.corpus) learn.With(entry.kernel, line).Run();
    if (!entry.corpus.empty()) TrimCorpus(database_, entry.kernel, entry.max_corpus);
    for (const auto& [key, bits] : entry.combinations) attnfuzz::AddCombinations(database_, entry.kernel, key, bits);
  }
}

void RunWriter::WriteStatus(const std::string& status) {
  database_.Execute("UPDATE _run SET updated = ?, status = ? WHERE number = ?", UnixTime(), status, number_);
}

void RunWriter::Flush(const std::string& status) {
  const double start = UnixTime();
  int64_t other_bytes = 0;
  for (const Entry& entry : entries_) {
    other_bytes += std::ssize(entry.corpus) * kCorpusLineBytes;
    for (const auto& [key, bits] : entry.combinations) other_bytes += std::ssize(bits);
  }
  sampler_->MakeRoom(other_bytes, status == "finished" ? kLastThinSeconds : kThinSeconds);
  Transaction transaction(database_);
  try {
    const int64_t before = database_.UsedBytes();
    WriteRows();
    WriteFindings();
    WriteTotals();
    WriteCorpus();
    WriteStatus(status);
    const int64_t grown = database_.UsedBytes() - before;
    transaction.Commit();
    sampler_->Saved(grown);
  } catch (const DatabaseError&) {
    terms_.clear();  // The new ones are rolled back.
    throw;
  }
  last_flush_ = start;
  sequence_ += std::ssize(rows_);
  rows_.clear();
  texts_.clear();
  suite_.clear();
  recordings_.clear();
  fixed_.clear();
  findings_.reset();
  for (Entry& entry : entries_) {
    entry.corpus.clear();
    entry.combinations.clear();
  }
}

void RunWriter::Abandon() {
  Transaction transaction(database_);
  WriteFindings();
  WriteStatus("failed");
  transaction.Commit();
}

bool RunWriter::IsFull() const { return rows_.size() >= kFlushRows; }

void RunWriter::FlushIfDue() {
  if (std::abs(UnixTime() - last_flush_) >= kFlushSeconds) Flush();
}

}  // namespace attnfuzz
