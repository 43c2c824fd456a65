// One cause of failures in one kernel, with its smallest case.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json_text.h"
#include "cases/recipe/case.h"
#include "db/database.h"
#include "invariants/invariant.h"
#include "oracles/verdict.h"

namespace attnfuzz {

// How often a case is run to see whether it is flaky.
inline constexpr int64_t kFlakyTries = 200;

struct Finding {
  std::string id;  // A hash of the kernel's name, the kind, what it fits and `features`.
  std::string kernel;
  Verdict kind = Verdict::kOverBudget;
  std::optional<InvariantId> invariant;  // That it breaks, if its kind is kBitsDiffer.
  bool corner = false;
  double ratio = 0;
  Case c;
  std::string detail;  // The worst element, or the message. It starts with the name of its output, if it has one.

  std::vector<std::string> features;  // The names of what it needs.
  std::string needs;                  // The same for people, with the neighbours that pass.
  std::string region;                 // The same as a domain: failures inside it count as this finding.
  // Every smallest set of allowances or conventions under which it passes, the tightest first.
  std::vector<std::vector<std::string>> fits;
  std::vector<std::string> others;   // The kernels that pass this case.
  int64_t reruns = 0, recurred = 0;  // Of a failure that does not always recur.
  bool minimal = true;               // False if shrinking was cut short.
  // Where the errors lie: the worst ratio in each cell of a grid over the output's rows (down) and channels (across).
  std::vector<std::vector<float>> error_map;
  std::string settings;  // Settings::Stored.
  std::string code;      // EntryInfo::code, of the code that failed. Empty in a finding of release 1.0.

  // What an entry of --known takes from it.
  std::string reach;      // `region`, widened to hold every failure that was counted as this finding.
  double error = 0;       // The largest RelativeError::total among those.
  std::string leave_out;  // A clause of --only that holds outside `reach`, if there is one.

  // What ties it to other findings of the same cause.
  std::vector<Case> twins;  // Other ways to say what `c` says, which fail too.
  OutputSet spoils;         // If it is about a gradient: that, and the others that are wrong with it.
  bool slight = false;      // It is a loss of precision: no values make its error gross.

  // These depend on who asks, and are not stored with the rest.
  int64_t count = 0;  // Failures seen, in a run or in all.
  bool fixed = false;
  std::string last_commit;           // Of the latest run that saw it.
  std::optional<std::string> known;  // The reason given in --known.
};

// How often its case must pass before it counts as passing. At the rate seen, that many tries all miss a flaky failure
// with a chance of e^-10.
int64_t TriesFor(const Finding& finding);

// The public form, as --json prints it.
json FindingJson(const Finding& finding);

// With the private members too.
std::string FindingBody(const Finding& finding);
Finding ParseFindingBody(const std::string& body);

// Open ones first, corners last.
std::vector<Finding> LoadFindings(const Database& database);

}  // namespace attnfuzz
