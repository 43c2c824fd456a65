#include "kernels/zoo/schedule.h"

#include <algorithm>
#include <map>

namespace attnfuzz::kernel::zoo {
namespace {

using enum Fault;

// As an autotuner whose key leaves out the length.
int64_t TunedTile(const Job& job) {
  static std::map<std::pair<int32_t, int64_t>, int64_t> tuned;
  return tuned.try_emplace({job.dtype, job.head_dim}, job.options.max_kv_len > kKeyTile ? kKeyTile : 16).first->second;
}

}  // namespace

Schedule ScheduleFor(const Job& job, int64_t b) {
  Schedule schedule = {job.variant->key_tile, job.variant->splits, job.Rounds(kBackwards)};
  const int64_t queries = job.QLen(b), keys = job.KvLen(b);
  if (job.Has(kTunedByFirstCall)) schedule.key_tile = TunedTile(job);
  if (job.Has(kSplitsFromBatch) && job.batch < 4) {
    if (keys > 256) schedule.splits = kMaxSplits;
  }
  if (job.Has(kOddSequencesBackwards)) schedule.backwards = b % 2 == 1;
  if (job.Has(kDecodeSplitsKeys) && queries == 1) {
    if (keys > 128) schedule.splits = 2;
  }
  if (job.Has(kPrefixApart) && keys - queries >= kKeyTile) {
    schedule.splits = 2;
    schedule.prefix_tiles = (keys - queries) / kKeyTile;
  }
  if (job.Has(kSplitsFromCapacity) && (job.options.form == ATTNFUZZ_DECODE || job.options.form == ATTNFUZZ_CACHE))
    schedule.splits = std::clamp<int64_t>(job.k.size.token / 128, 1, kMaxSplits);
  if (job.Has(kTileFollowsPage) && job.block_table != nullptr) {
    if (job.k.size.token % kKeyTile != 0) schedule.key_tile = 16;
  }
  return schedule;
}

std::minstd_rand& Scheduler() {
  static std::minstd_rand scheduler(std::random_device{}());
  return scheduler;
}

}  // namespace attnfuzz::kernel::zoo
