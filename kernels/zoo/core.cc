// The zoo's loops over heads, query tiles, splits and key tiles.
#include <algorithm>
#include <vector>

#include "kernels/zoo/schedule.h"
#include "kernels/zoo/softmax.h"
#include "kernels/zoo/visibility.h"

namespace attnfuzz::kernel::zoo {
namespace {

using enum Fault;

float leftover = 0;  // Scratch as the last row of an earlier call left it.

class Core {
 public:
  explicit Core(const Job& job)
      : job_(job),
        races_(job.Has(kMergeRace) && Scheduler()() % 2 == 0),
        queries_(kQueryTile * job.head_dim),
        out_(job.v_dim) {}

  void AttendHead(int64_t b, int64_t head) {
    const int64_t kv_head = KvHeadOf(job_, head);
    if (b != b_ || kv_head != kv_head_) staged_.Load(job_, b, kv_head);
    b_ = b;
    kv_head_ = kv_head;
    schedule_ = ScheduleFor(job_, b);
    sums_.resize(kQueryTile * schedule_.splits * job_.v_dim);
    int64_t queries = job_.QLen(b);
    if (job_.Has(kLoneQueryDropped) && job_.IsCausal() && queries > 2 * kQueryTile) {
      if (queries % (2 * kQueryTile) == 1) --queries;
    }
    for (int64_t first = 0; first < queries; first += kQueryTile) {
      AttendQueries(head, first, std::min(kQueryTile, queries - first));
    }
  }

 private:
  struct Row {
    Query query;
    Sight sight;
    Partial splits[kMaxSplits];
  };

  void AttendQueries(int64_t head, int64_t first, int64_t count) {
    Fill(sums_.data(), count * schedule_.splits * job_.v_dim, 0);
    for (int64_t r = 0; r < count; ++r) {
      float* channels = queries_.data() + r * job_.head_dim;
      rows_[r].query = {channels, LoadQuery(job_, b_, head, first + r, channels)};
      rows_[r].sight.Aim(job_, b_, head, first + r);
      for (int64_t n = 0; n < schedule_.splits; ++n)
        rows_[r].splits[n] = {sums_.data() + (r * schedule_.splits + n) * job_.v_dim};
    }
    if (job_.Has(kStaleAccumulator) && b_ + head + first == 0) Fill(sums_.data(), job_.v_dim, 0 * leftover);

    AttendKeys(count);
    for (int64_t r = 0; r < count; ++r) {
      const float shift = rows_[r].sight.shift(), sink = job_.sinks ? job_.Sink(head) + shift : 0;
      const float lse = Finish(job_, {rows_[r].splits, static_cast<size_t>(schedule_.splits)}, sink, out_.data());
      StoreResult(job_, b_, head, first + r, out_.data(), job_.Has(kAlibiShiftsLse) ? lse : lse - shift);
    }
    if (job_.Has(kStaleAccumulator)) leftover = rows_[count - 1].splits[0].sum;
  }

  int64_t KeyTiles() const {
    const int64_t keys = staged_.count(), size = schedule_.key_tile;
    if (job_.Has(kLoneKeyDropped) && keys > size) {
      if (keys % size == 1) return keys / size;
    }
    if (job_.Has(kLongTailDropped) && keys > kChunk) return keys / size;
    return (keys + size - 1) / size;
  }

  void AttendKeys(int64_t rows) {
    const int64_t size = schedule_.key_tile, tiles = KeyTiles();
    const int64_t first = rows_[job_.Has(kWindowFromLastRow) ? rows - 1 : 0].sight.band().begin / size;
    int64_t last_key = rows_[rows - 1].sight.band().end;
    if (job_.Has(kChunkOfTileStart) && job_.chunk > 0)
      last_key = std::min(last_key, (rows_[0].sight.band().begin / job_.chunk + 1) * job_.chunk);
    const int64_t end = std::min(tiles, (last_key + size - 1) / size);
    for (int64_t n = first; n < end; ++n) {
      const int64_t tile = schedule_.backwards ? first + end - 1 - n : n, split = schedule_.SplitOf(tile, tiles);
      if (races_ && split > 0 && tile + 1 == tiles) continue;
      const Range keys = {tile * size, std::min((tile + 1) * size, staged_.count())};
      for (int64_t r = 0; r < rows; ++r) Step(rows_[r], keys, rows_[r].splits[split]);
    }
  }

  void Step(const Row& row, Range keys, Partial& partial) {
    float bias[kKeyTile];
    if (row.sight.Bias(job_, keys, bias)) return Absorb(job_, row.query, staged_, keys, bias, partial);
    if (row.sight.band().begin <= keys.begin && keys.end <= row.sight.band().end) partial.skipped_tile = true;
  }

  const Job& job_;
  const bool races_;  // A merge that waits for nothing runs too early in this call.
  std::vector<float> queries_, sums_, out_;
  Row rows_[kQueryTile];
  Schedule schedule_{};
  Staged staged_;
  int64_t b_ = -1, kv_head_ = -1;  // What `staged_` holds.
};

}  // namespace

void Attend(const Job& job) {
  Core core(job);
  int64_t grid = job.batch * job.heads;
  if (job.Has(kGrid16Bits)) grid = static_cast<uint16_t>(grid);
  for (int64_t block = 0; block < grid; ++block) {
    const int64_t b = block / job.heads;
    if (job.Has(kEmptySequenceEndsBatch) && job.q_starts != nullptr) {
      if (job.QLen(b) == 0) break;
    }
    core.AttendHead(b, block % job.heads);
  }
}

}  // namespace attnfuzz::kernel::zoo
