// The committed list of failures that do not fail a run.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "db/finding.h"
#include "harness/settings.h"
#include "harness/trial.h"
#include "triage/reading.h"

namespace attnfuzz {

// One line. It says itself which failures it covers, and its id only names them.
struct KnownEntry {
  std::string id, kernel, reason;
  Verdict kind = Verdict::kOverBudget;
  std::optional<InvariantId> invariant;
  Domain region;
  double error = 0;  // As Finding::error.
  std::vector<std::string> fits;
  std::string message;
  OutputSet gradients;  // As Finding::spoils.

  bool Covers(Trial& trial, const Kernel& tested, const Result& failure) const;
};

// In a run, a finding has the id of an entry exactly if that entry covers its failures.
class KnownFindings {
 public:
  // Each line is an id, a JSON object and a reason. # starts a comment. Throws InputError.
  static KnownFindings Read(const std::string& path);

  // The file of --known, if there is one, without the entries of other kernels.
  static KnownFindings Of(const Settings& settings);

  const KnownEntry* Covering(Trial& trial, const Kernel& kernel, const Result& failure) const;
  // Each gradient that fails needs an entry of its own. This is the failure without those that have one.
  Result WithoutCovered(Trial& trial, const Kernel& kernel, const Result& failure) const;
  std::optional<std::string> Reason(const std::string& id) const;

  // Whether the file has the id, for whichever kernel.
  bool Lists(const std::string& id) const;

  // What to tell of the lines that have only an id and a reason, and so cover nothing. Empty if there are none.
  struct Advice {
    std::string text;
    bool complete = true;  // It has the new line for each.
  };
  Advice OnBareIds(const std::vector<Finding>& findings) const;

 private:
  struct BareId {
    std::string place, id, reason;
  };

  const KnownEntry* FirstCovering(Trial& trial, const Kernel& kernel, const Result& failure) const;
  void ReadLine(std::string_view text, const std::string& place);

  std::vector<KnownEntry> entries_;
  std::vector<std::string> ids_;
  std::vector<BareId> bare_;
};

// The line that lists a finding, without a reason.
std::string KnownLine(const Finding& finding);

// Whether a finding of a kernel makes the run fail.
bool FailsRun(const Finding& finding, const Settings& settings);

}  // namespace attnfuzz
