#include "db/sampler.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "db/disk.h"

namespace attnfuzz {
namespace {

constexpr int64_t kLeastSample = 256;  // Is kept whatever the room.
constexpr int64_t kMostBatchRows = 20'000;
constexpr double kMostStallSeconds = 1;  // The jobs wait while the supervisor thins.

}  // namespace

Sampler::Sampler(const Database& database, int64_t run, size_t entries, const Room& room)
    : database_(database),
      room_(room),
      first_key_(run << kSequenceBits),
      free_at_start_(FreeBytes(database.path()) + database.SpareBytes()),
      room_bytes_(room.max_file_bytes
                      ? std::clamp<int64_t>(*room.max_file_bytes - database.UsedBytes(), 0, free_at_start_)
                      : free_at_start_ / 2),
      worst_(entries) {
  database.LimitLog(room_bytes_ / 8);
}

void Sampler::Add(const Result& result) {
  pending_.push_back(result);
  ++strata_[IsFailure(result.verdict)].seen;
  auto& worst = worst_[result.entry];
  if (result.verdict != Verdict::kPass || std::isnan(result.ratio)) return;
  if (worst.size() == kWorstPasses && result.ratio <= worst.begin()->first) return;
  worst.emplace(result.ratio, result.sequence);
  if (worst.size() > kWorstPasses) worst.erase(worst.begin());
}

bool Sampler::Keeps(const Result& result) const {
  return (result.case_id & strata_[IsFailure(result.verdict)].mask()) == 0 ||
         (!std::isnan(result.ratio) && worst_[result.entry].contains({result.ratio, result.sequence}));
}

std::vector<int64_t> Sampler::Kept() const {
  std::vector<int64_t> kept;
  for (const Result& result : pending_) {
    if (Keeps(result)) kept.push_back(result.sequence);
  }
  return kept;
}

int64_t Sampler::PendingBytes() const {
  int64_t bytes = 0;
  for (const Result& result : pending_) bytes += Keeps(result) ? result.bytes : 0;
  return bytes;
}

// The limit that so many more bytes would pass, if any.
std::string Sampler::Exceeded(int64_t bytes) const {
  if (bytes_ + bytes <= most_bytes_) return "";  // Thinning has freed them.
  if (room_.max_file_bytes && database_.UsedBytes() + bytes > *room_.max_file_bytes) return "--max-db";
  if (!room_.max_file_bytes && !room_.shipped_bytes && bytes_ + bytes > room_bytes_)
    return "half of the disk's free space";
  // Others may use the disk too. The bytes go into the log first, and so count twice.
  return FreeBytes(database_.path()) + database_.SpareBytes() - 2 * bytes < free_at_start_ / 8
             ? "what is left of the disk"
             : "";
}

bool Sampler::OutrunsShipping(int64_t bytes) const {
  if (!room_.shipped_bytes || bytes_ + bytes <= *room_.shipped_bytes / 2) return false;
  const auto so_far = static_cast<double>((strata_[0].kept() + strata_[1].kept()) * kResultBytes);
  const double to_come = so_far * (1 - progress_) / std::max(progress_, 1e-6) + static_cast<double>(bytes);
  return to_come > static_cast<double>(std::max(*room_.shipped_bytes - bytes_, *room_.shipped_bytes / 16));
}

bool Sampler::Halve(const std::string& limit) {
  Stratum& greater = *std::ranges::max_element(strata_, {}, &Stratum::kept);
  if (greater.kept() < 2 * kLeastSample) return false;
  ++greater.level;
  sampling_ = {int64_t{1} << strata_[0].level, int64_t{1} << strata_[1].level,
               sampling_.limit.empty() ? limit : sampling_.limit};
  return true;
}

// Deleting every other row would leave each page half empty, so those that stay are written anew.
void Sampler::ThinSome() {
  std::vector<int64_t> worst;
  for (const auto& passes : worst_) {
    for (const auto& [ratio, sequence] : passes) worst.push_back(first_key_ + sequence);
  }
  database_.ExecuteScript(
      "PRAGMA temp_store = MEMORY; CREATE TEMP TABLE IF NOT EXISTS kept AS SELECT * FROM _fuzzed LIMIT 0");
  Transaction transaction(database_);
  const int64_t before = database_.UsedBytes(), from = first_key_ + thin_from_, end = first_key_ + thin_past_;
  const int64_t past = database_
                           .QueryInt("SELECT key FROM _fuzzed WHERE key >= ? AND key < ? LIMIT 1 OFFSET ?", from, end,
                                     std::clamp(room_bytes_ / 16 / kResultBytes, kLeastSample, kMostBatchRows))
                           .value_or(end);
  database_.Execute(R"(INSERT INTO kept SELECT * FROM _fuzzed WHERE key >= ? AND key < ?
                       AND (case_id & CASE WHEN verdict > 2 THEN ? ELSE ? END = 0 OR key IN (SELECT value FROM json_each(?))))",
                    from, past, strata_[1].mask(), strata_[0].mask(), fmt::format("[{}]", fmt::join(worst, ",")));
  database_.Execute("DELETE FROM _fuzzed WHERE key >= ? AND key < ?", from, past);
  database_.ExecuteScript("INSERT INTO _fuzzed SELECT * FROM kept; DELETE FROM kept");
  const int64_t freed = before - database_.UsedBytes();
  transaction.Commit();
  bytes_ -= freed;
  thin_from_ = past - first_key_;
}

void Sampler::MakeRoom(int64_t other_bytes, double seconds) {
  while (OutrunsShipping(PendingBytes()) && Halve("the task's share of the space")) {
  }
  for (const double start = UnixTime();;) {
    const std::string limit = pending_.empty() ? "" : Exceeded(PendingBytes() + other_bytes);
    if (thin_from_ < thin_past_) {
      if (std::abs(UnixTime() - start) > (limit.empty() ? seconds : std::max(seconds, kMostStallSeconds))) return;
      ThinSome();
    } else if (!limit.empty() && Halve(limit)) {
      thin_from_ = 0;
      thin_past_ = written_;
    } else {
      return;
    }
  }
}

void Sampler::Saved(int64_t bytes) {
  bytes_ += bytes;
  most_bytes_ = std::max(most_bytes_, bytes_);
  if (!pending_.empty()) written_ = pending_.back().sequence + 1;
  pending_.clear();
}

}  // namespace attnfuzz
