// One kernel in one job, with all that the job has learned of it.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "campaign/report.h"
#include "search/pace.h"
#include "search/pairing.h"
#include "triage/triage.h"

namespace attnfuzz {

class Subject {
 public:
  // `stalls` counts its hangs that did not recur, in all the jobs. Throws InputError if the kernel cannot be loaded.
  // `is_late` ends the experiments on what it refuses.
  Subject(const Settings& settings, TriageOptions options, std::atomic<int64_t>& stalls, std::function<bool()> is_late);

  Kernel& kernel() { return kernel_; }
  Triage& triage() { return triage_; }
  const EntryInfo& entry() const { return report_.entry; }

  Pace& pace() { return pace_; }

  // Counts what earlier runs of the same code have met. `inherited` is Inheritance::combinations.
  void Inherit(const std::map<std::string, std::string>& inherited);

  // See Coverage::Aim.
  std::optional<Case> AimAtMissing(Random& random, double max_work);

  // Spent on the cases that it was given.
  double effort() const { return effort_; }

  // Makes the cases of a search. It keeps clear of refusals and of frequent faults, but now and then tries a refusal
  // again.
  const Generator& NextGenerator(Random& random);

  // Throws InputError, naming the clause in the way, if the kernel's domain and --only have no case in common.
  void CheckSearchable(Random& random);

  // Whether a case that was drawn for another kernel is worth its time.
  bool Wants(Trial& trial) const;

  // Runs a case to which there is no Objection, and keeps count of it. Failures are left to the caller.
  Result Run(Trial& trial, Invariants invariants, Random& random, bool searching, double cutoff = kInfinity);
  // Those for the next case of a search.
  Invariants InvariantsFor(const Case& c) const;

  // Whether the verdict is one for triage.
  bool Fails(const Result& result) const { return result.Fails(kernel_.settings()); }

  void Note(const std::string& note);
  void MarkFixed(const std::string& id) { report_.fixed.push_back(id); }
  void MarkFailure(double seconds, int64_t drawn);

  KernelReport Report(bool searching);

 private:
  void CountCovered(const Case& c, const Result& result);
  const Generator& Reachable();
  Result Settle(Trial& trial, Invariants invariants, Result first);
  std::vector<std::string> NeverVaried() const;
  void ShrinkRefusal(Refusal& refusal, const Result& result);
  std::optional<std::string> PassesOnly() const;
  std::map<std::string, std::string> NeverDrawn() const;

  Kernel kernel_;
  std::atomic<int64_t>& stalls_;
  KernelReport report_;
  std::function<bool()> is_late_;
  Triage triage_;
  Refusals refusals_;
  Domain searchable_;
  std::map<std::string, Generator> generators_;                // By the clauses that they add to `searchable_`.
  std::map<std::string, std::set<std::string>> param_values_;  // Those that it was given.
  std::vector<std::vector<int64_t>> counts_;                   // For each field: by word, or the largest size.
  std::deque<Case> passed_, not_passed_;                       // The latest of each.
  Pace pace_;
  Pairing pairing_;
  Coverage coverage_;
  std::optional<Generator> reachable_;  // Over `searchable_`, less corners and what it refuses.
  std::string ruled_out_by_;            // What it was known to refuse when that was made.
  double effort_ = 0, audit_credit_ = 0;
};

}  // namespace attnfuzz
