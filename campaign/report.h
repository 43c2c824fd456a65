// What a job knows of one kernel so far. It travels to the supervisor as JSON, where the jobs' reports are added up.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/json_text.h"
#include "db/finding.h"
#include "db/run_writer.h"
#include "invariants/tally.h"
#include "search/combinations.h"
#include "triage/refusals.h"

namespace attnfuzz {

// Of the cases that the kernel took.
struct Covered {
  std::map<std::string, std::map<std::string, int64_t>> counts;  // By field and word.
  std::map<std::string, int64_t> largest;                        // By size.
  PairTallies invariants;

  std::optional<Coverage> coverage;  // Of a search.
  bool adds_up = false;              // With earlier runs of the same code.
  bool is_rising = true;             // New triples were met lately. Only the supervisor knows.
};

struct KernelReport {
  EntryInfo entry;
  std::vector<std::string> notes;
  std::map<std::string, std::string> never_drawn;  // An option, and why.
  std::vector<std::string> never_varied;           // Parameters of the kernel, each as "name=value".
  std::string backward;                            // A backward pass that is not tested, and why.
  Covered covered;
  std::vector<Finding> findings;
  std::vector<std::string> fixed;  // Ids.
  std::vector<Refusal> refusals;
  std::string learned;                     // What it takes, as its refusals showed.
  std::optional<std::string> passes_only;  // The --only under which nothing failed or was refused.

  int64_t sampled = 0;
  int64_t rejected = 0;               // Invalid calls, which pass without an output.
  int64_t unjudged = 0;               // See Kernel.
  double max_row_ratio = 0;           // Among the passes.
  double first_failure_seconds = -1;  // From the start of the search.
  int64_t first_failure_case = -1;

  // The supervisor's own counts.
  Totals totals;
  std::map<std::string, int64_t> skipped;             // By reason.
  std::vector<std::pair<uint64_t, Outcome>> results;  // By the case's id, in a run that shrinks nothing.

  // Whether any case showed the kernel to be right or wrong.
  bool Decided() const;

  // Why decided cases and no failing finding still make no pass: a finding was lost, or none of `asked` had a pair.
  std::optional<std::string> Gap(Invariants asked) const;

  void Add(const KernelReport& other);
};

std::string EncodeReports(const std::vector<KernelReport>& reports);
std::vector<KernelReport> DecodeReports(std::string_view text);

json CoveredJson(const Covered& covered);

// Runs with the same key add up their combinations.
std::string CombinationsKey(const EntryInfo& entry);

}  // namespace attnfuzz
