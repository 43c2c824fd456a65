// Telling whether two failures have one cause, from what each needs.
#pragma once

#include <string>
#include <vector>

#include "cases/recipe/domain.h"
#include "db/finding.h"
#include "harness/trial.h"

namespace attnfuzz {

// Whether a failure of kind `seen` can come from the fault behind a finding of kind `found`.
bool KindExplains(Verdict found, Verdict seen);

// Whether failures of this kind are told apart by their messages.
bool GoesByMessage(Verdict kind, std::string_view detail);

// Whether `result` may be the failure of that kind and detail again, wherever it shows.
bool IsAlike(Verdict kind, std::optional<InvariantId> invariant, std::string_view detail, const Result& result);
inline bool IsAlike(const Finding& finding, const Result& result) {
  return IsAlike(finding.kind, finding.invariant, finding.detail, result);
}

// Whether the failure is finite values that are nearly right.
bool IsSlight(const Case& c, const Result& result);

// Whether it is about a gradient that was left unwritten. Every way to hide a key leads to that same mistake.
inline bool IsUnwrittenGradient(const Finding& finding) {
  return finding.kind == Verdict::kMemory && finding.spoils.any();
}

// Whether a finding stands for every such failure: it is one, and needs no option and fits nothing.
bool IsLossOfPrecision(const Finding& finding);

// The message of an exception may end with this, and then with the line that raised it.
inline constexpr std::string_view kRaisedAt = "; raised at ";

// A message without its numbers and its place, to group those that differ only in them.
std::string Signature(std::string_view message);

// An id that survives a new seed or a smaller case. `kernel` is the name that the kernel's ids come from.
std::string FindingId(const Finding& finding, const std::string& kernel);

// Eight digits of a hash.
std::string ShortId(std::string_view text);

// Sets `reach`, and for an error `leave_out` with it.
void SetReach(Finding& finding, std::string reach);

// Adds a finding to a list, joining it with any of the same cause.
void JoinFinding(std::vector<Finding>& findings, Finding finding);

}  // namespace attnfuzz
