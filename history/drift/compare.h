// What changed between two runs of a kernel. docs/drift.md gives the method.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "history/drift/snapshot.h"

namespace attnfuzz {

// "verdict", "time", "rms", "bias", "lse_error", and "dq_rms", "dq_bias" and so on for each gradient.
std::vector<std::string> MetricNames();

struct Change {
  std::string kernel;
  std::string metric;  // One of MetricNames.
  std::string slice;   // In the syntax of --only. Empty for all cases.

  // New over old, and its confidence interval. For `bias` it is of the rms error, had only the bias changed. For
  // `verdict` it is of 1 + the number of cases in the slice that do not pass.
  double factor = 1, low = 1, high = 1;
  bool worse = false;

  int64_t cases = 0;             // Paired cases in the slice.
  double before = 0, after = 0;  // The slice's median; for `verdict`, the cases that do not pass.
  std::string from, to;          // For `verdict`: the names of the old and the new one.
  int64_t moved = 0;             // For `verdict`: the cases that went from the one to the other.
  uint64_t case_id = 0;          // A case that shows the change.
  std::string case_line, file;   // That case, and its recording if it was judged.

  // Whether it should fail a build: a new failing verdict, a new refusal of a case that did not fail, or a
  // figure worse by more than `threshold` (0.05 is 5%).
  bool Alerts(double threshold) const;
};

struct Comparison {
  int64_t paired = 0;     // Cases that both have. With none, nothing was compared.
  int64_t identical = 0;  // Those whose output has the same bits.
  int64_t timed = 0;      // Those whose times were compared.
  std::vector<Change> changes;
  std::vector<std::string> notes;  // How the machine, threads, libraries, allowances or cases differ.
};

struct Metrics {
  bool error = true;  // All but time.
  bool time = true;
  bool unsteady = false;  // The kernel is known to give other bits on each start, so its error wobbles by itself.
};

// Every change that stands out from the noise, whatever its size. It takes some milliseconds, but
// next to none for equal outputs if times are left out.
Comparison Compare(const Snapshot& before, const Snapshot& after, Metrics metrics = {});

// Whether both ran on the same kind of machine and device, with as many threads.
bool TimesCompare(const Entry& a, const Entry& b);

// False if one ran under an interpreter and the other on a GPU. The two share a source, but no arithmetic.
bool MayPair(const Entry& a, const Entry& b);

// Whether both ran the same committed code in the same surroundings.
bool SameCode(const Entry& a, const Entry& b);

// Whether the latest commit that ran some cases twice gave other bits on them. `runs` are in the order in which they
// ran.
bool IsUnsteady(std::span<const Entry> runs, const std::function<const Snapshot&(const Entry&)>& read);

// What differs between two runs besides the kernel's code and results, a sentence each.
std::vector<std::string> Differences(const Snapshot& before, const Snapshot& after);

// "5%" or "0.05". Throws InputError.
double ParseThreshold(const std::string& text);

// "rms +3.1% (+2.9% to +3.3%) on dtype=bf16 kv_len=1025.., 45 cases".
std::string ChangeText(const Change& change);

}  // namespace attnfuzz
