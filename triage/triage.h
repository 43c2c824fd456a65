// From the failures of one kernel to its findings: one for each cause.
#pragma once

#include <deque>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "db/finding.h"
#include "triage/explainer.h"
#include "triage/known.h"
#include "triage/rerunner.h"

namespace attnfuzz {

struct TriageOptions {
  double max_effort = 3e11;                  // For shrinking one failure: about half a minute.
  double max_seconds = 1e9;                  // Likewise, in a run that need not repeat.
  std::function<bool()> out_of_time;         // Ends shrinking early.
  std::function<void()> changed;             // Findings were added or replaced.
  std::function<void(Finding&)> ask_others;  // Fills in Finding::others.
  std::string id_name;                       // See Inheritance::id_name.
  KnownFindings known;
};

class Triage {
 public:
  // `code` is the kernel's EntryInfo::code.
  Triage(Kernel& kernel, std::string code, TriageOptions options);

  // So that an interrupted run still reports them, the failure being worked on is among them, unshrunk, and so is one
  // that waits its turn if nothing of its kind is.
  std::vector<Finding> Findings() const;

  // Every call that the kernel gets, in order, since a failure may need earlier ones.
  void Remember(const Case& c, double effort);

  // Counts a failure under its finding, after shrinking and explaining it if it is new. A pinned case is never a
  // corner.
  void Report(Trial& trial, const Result& result, bool pinned);

  // Explains a failure as it is, under the id of its case.
  void ReportUnshrunk(Trial& trial, const Result& result);

  // Takes over a finding of an earlier run whose case has just failed again. False if it failed in another way.
  bool Adopt(Finding finding, Trial& trial, const Result& result, int64_t count);

  bool Knows(Trial& trial, const Result& result);

  // Works through the failures that had to wait.
  void Finish();

  // Where the search should stay for now, so that frequent faults do not take all its time: clauses of a domain.
  const std::string& Steering();
  bool Avoids(const Case& c) const;

  // Clauses that together leave out every finding that can be left out, the shortest first.
  std::vector<std::string> Exclusions() const;

 private:
  struct Cause {
    Finding finding;
    std::vector<Domain> regions;  // Its own, and those of the findings that it absorbed.
    Domain reach;
    std::string outside;
    double effort = 0;  // Spent on its failures.
    bool avoided = false;
    std::set<Verdict> kinds;  // Of the findings that were joined into it. It shows in those ways too.
  };

  Cause* Explaining(const Case& c, const Result& result);
  bool SwitchReading(Trial& trial, const Result& result);
  void Count(Cause& cause, const Trial& trial, const Result& result, bool pinned);
  void Extend(Cause& cause, const Case& c, const Result& result) const;
  void CountKnown(const KnownEntry& entry, const Trial& trial, const Result& result, bool pinned);
  void CountFitting(Trial& trial, const Result& own, bool pinned);
  void SetId(Finding& finding) const;
  void Investigate(Case c, const Result& failure, bool pinned, const std::vector<Case>& history);
  void Postpone(const Case& c, const Result& failure, bool pinned);
  Finding Unshrunk(const Case& c, const Result& failure, bool pinned) const;
  void Announce(const Case& c, const Result& failure, bool pinned);
  void KeepUnexplained(std::vector<std::string> features, int64_t reruns);
  // Makes a finding of a shrunk case. Returns whether that is a new cause with a region of its own.
  bool AddShrunk(Rerunner& rerunner, const Case& first, const Shrunk& shrunk, const CaseFilter& valid, bool pinned);
  bool Add(Finding finding);
  void UpdateReading();

  Kernel& kernel_;
  TriageOptions options_;
  std::string code_;
  Explainer explainer_;
  std::vector<Cause> causes_;
  std::optional<Finding> pending_;
  Reading reading_;  // What the fitting findings add up to.
  std::deque<Case> history_;
  std::vector<std::pair<Finding, bool>> waiting_;  // Unshrunk, and whether its case is pinned.
  double effort_ = 0, wasted_ = 0;  // In all, and on failures that turned out to be known or were cut short.
  std::string steering_;
};

}  // namespace attnfuzz
