// Logging one run. Everything is buffered, and written by Flush in one transaction.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cases/recipe/case.h"
#include "db/case_row.h"
#include "db/database.h"
#include "db/finding.h"
#include "db/sampler.h"
#include "oracles/record.h"

namespace attnfuzz {

struct RunInfo {
  std::string command;  // "fuzz", "replay", "judge", ...
  std::optional<int64_t> seed;
  int jobs = 1;
  std::string machine, version;
  Room room;
};

struct Totals {
  std::array<int64_t, kVerdictCount> counts{};
  std::array<double, kVerdictCount> max_ratios{};
  int64_t skipped = 0;

  int64_t Count(Verdict verdict) const { return counts[static_cast<int>(verdict)]; }
  int64_t Cases() const;
  int64_t Failed() const;
  int64_t Judged() const { return Cases() - Count(Verdict::kRefused); }
};

class RunWriter {
 public:
  // Records the run at once, as running. Below, `entry` is an index into `entries`.
  RunWriter(const Database& database, const RunInfo& info, const std::vector<EntryInfo>& entries);

  const std::string& id() const { return id_; }
  int64_t number() const { return number_; }
  int64_t entry_id(size_t entry) const { return entries_[entry].id; }
  const Totals& totals(size_t entry) const { return entries_[entry].totals; }

  // A fuzzed result counts in the totals even if there is no room to log it.
  const Sampling& sampling() const { return sampler_->sampling(); }
  void SetProgress(double share) { sampler_->SetProgress(share); }

  void AddFuzzed(size_t entry, const CaseRow::Plain& plain, std::string_view members, const Outcome& outcome);
  void AddPinned(size_t entry, const Case& c, const Outcome& outcome);
  // `shape` has the recording's plain fields and options, and `content` is a hash of its inputs.
  void AddJudged(size_t entry, const Case& shape, uint64_t content, const std::string& file, const Outcome& outcome);
  void AddSkipped(size_t entry, int64_t count = 1) { entries_[entry].totals.skipped += count; }
  // The cases that the run was asked for, whichever of them it gets to. `drift` compares runs of one suite, and needs
  // the cases that were skipped too.
  void SetSuite(const std::vector<Case>& cases);

  void SetCovered(size_t entry, std::string json) { entries_[entry].covered = std::move(json); }
  void AddToCorpus(size_t entry, std::string line);
  void AddCombinations(size_t entry, const std::string& key, std::string bits) {
    entries_[entry].combinations[key] = std::move(bits);
  }

  // All the findings of this run so far, with its own counts. One that an earlier call listed and this one does not is
  // taken back.
  void SetFindings(std::vector<Finding> findings) { findings_ = std::move(findings); }

  // Only the first call for an id counts, so that a run beside this one can open the finding again.
  void MarkFixed(const std::string& finding_id);

  size_t unsaved_rows() const { return rows_.size(); }
  bool IsFull() const;  // Then it is best flushed at once.

  // These throw DatabaseError, having written nothing and lost nothing.
  void Flush(const std::string& status = "running");
  void FlushIfDue();

  // Ends the run as failed, with its findings but without the unsaved results. A nearly full disk may still take that.
  void Abandon();

 private:
  struct Entry {
    int64_t id;
    std::string kernel, covered = "{}";
    Totals totals;
    int64_t max_corpus = 0;                           // Lines, with those of earlier runs.
    std::deque<std::string> corpus;                   // Until they are written.
    std::map<std::string, std::string> combinations;  // Likewise.
  };
  struct Row {
    size_t entry;
    CaseRow::Plain plain;
    Outcome outcome;
    size_t text_size;  // Of its part of `texts_`: the members of a fuzzed case, or else the line and the file.
    enum Kind { kFuzzed, kPinned, kJudged } kind;
    size_t line_size = 0;
  };

  void Add(const Row& row);
  void WriteRows();

  void WriteFindings();
  void WriteTotals();
  void WriteCorpus();
  void WriteStatus(const std::string& status);
  int64_t TermId(std::string_view text);

  const Database& database_;
  std::string id_;
  int64_t number_ = 0, sequence_ = 0;
  double last_flush_ = 0;
  std::vector<Entry> entries_;
  std::optional<Sampler> sampler_;  // From when the run has its number.
  std::vector<Row> rows_;
  std::string texts_;
  std::vector<Case> suite_;  // Until they are written.
  std::optional<std::string> suite_id_;
  std::set<uint64_t> recordings_;  // Those that the rows name.
  std::optional<std::vector<Finding>> findings_;
  std::vector<std::string> fixed_;
  std::set<std::string> ever_fixed_;
  std::vector<std::pair<uint64_t, int64_t>>
      terms_;  // Hashes of texts with their ids, each at the place that its hash gives.
};

}  // namespace attnfuzz
