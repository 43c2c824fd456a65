// Which of a search's results are logged, so that a run of any length stays within its room.
//
// At first that is all of them. Each time that the room is used up, half of those kept so far go: a result stays if one
// more low bit of its case's id is 0. The sample is thus even over the whole run, and has the same cases for each
// kernel. Failures are halved apart from the rest, and only while they are the greater part. The worst passes always
// stay.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "db/database.h"
#include "oracles/record.h"

namespace attnfuzz {

constexpr int kSequenceBits = 40;      // Of a key in _fuzzed.
constexpr int64_t kResultBytes = 150;  // Of a row there, on average.
constexpr size_t kWorstPasses = 100;   // Of each kernel.

// By default, a run may take half of the space that is free at its start.
struct Room {
  std::optional<int64_t> max_file_bytes;
  // For a run whose results are copied away for good as it goes on. Once they have taken half of this, it keeps the
  // share of the rest that fits at its pace so far.
  std::optional<int64_t> shipped_bytes;
};

struct Sampling {
  int64_t one_in = 1, failures_one_in = 1;
  std::string limit;  // The one that was met first, for people. Empty while every result is logged.
};

class Sampler {
 public:
  struct Result {
    size_t entry;
    int64_t sequence;
    uint64_t case_id;
    Verdict verdict;
    double ratio;
    int64_t bytes;  // Rather too many than too few.
  };

  Sampler(const Database& database, int64_t run, size_t entries, const Room& room);

  // What the run may add to the file, as of its start.
  int64_t room() const { return room_bytes_; }
  const Sampling& sampling() const { return sampling_; }

  void Add(const Result& result);
  void SetProgress(double share) { progress_ = share; }

  // Before the results that were added are written, with `other_bytes` beside them. It thins the earlier ones until
  // they fit, and then for up to `seconds` if that is unfinished. Throws DatabaseError, and can then be called again.
  void MakeRoom(int64_t other_bytes, double seconds);

  // Their sequence numbers, in order.
  std::vector<int64_t> Kept() const;

  // They are written, and the file grew by so much.
  void Saved(int64_t bytes);

 private:
  struct Stratum {
    int level = 0;     // One in 2^level is kept.
    int64_t seen = 0;  // Kept or not.

    uint64_t mask() const { return (uint64_t{1} << level) - 1; }
    int64_t kept() const { return seen >> level; }
  };

  bool Keeps(const Result& result) const;
  int64_t PendingBytes() const;
  std::string Exceeded(int64_t bytes) const;
  bool OutrunsShipping(int64_t bytes) const;
  bool Halve(const std::string& limit);
  void ThinSome();

  const Database& database_;
  Room room_;
  int64_t first_key_, free_at_start_, room_bytes_;
  std::array<Stratum, 2> strata_;                            // The second is of the failures.
  std::vector<std::set<std::pair<double, int64_t>>> worst_;  // For each entry, ratios and sequence numbers.
  std::vector<Result> pending_;
  int64_t bytes_ = 0, most_bytes_ = 0;     // That the run holds in the file, now and ever.
  int64_t written_ = 0;                    // One past the last sequence number.
  int64_t thin_from_ = 0, thin_past_ = 0;  // Those between have yet to be halved.
  double progress_ = 0;
  Sampling sampling_;
};

}  // namespace attnfuzz
