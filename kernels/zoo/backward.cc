// The zoo's backward pass: one query at a time, against the tiles of keys that it sees.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <new>
#include <vector>

#include "kernels/common/gradients.h"
#include "kernels/zoo/loops.h"
#include "kernels/zoo/memory.h"
#include "kernels/zoo/schedule.h"
#include "kernels/zoo/variant.h"
#include "kernels/zoo/visibility.h"

namespace attnfuzz::kernel::zoo {
namespace {

using enum Fault;
using Floats = std::vector<float>;

constexpr int64_t kBackwardQueryTile = 64;

class Backward {
 public:
  Backward(const Job& job, const Gradients& g)
      : job_(job), g_(g), q_(job.head_dim), dq_(job.head_dim), dout_(job.v_dim), row_(job.v_dim), dsinks_(job.heads) {}

  void DifferentiateGroup(int64_t b, int64_t kv_head) {
    b_ = b;
    const int64_t keys = job_.KvLen(b), group = job_.Group();
    staged_.Load(job_, b, kv_head);
    k_.resize(keys * job_.head_dim);
    for (int64_t j = 0; j < keys; ++j)
      Gather(job_.k, job_.KeyRow(job_.k, b, kv_head, j), {0, job_.head_dim}, k_.data() + j * job_.head_dim);
    ToOperand(k_.data(), std::ssize(k_), false);
    for (Floats* each : {&p_, &dp_, &slopes_}) each->resize(keys);
    seen_.assign((keys + kKeyTile - 1) / kKeyTile, false);
    Floats dk(keys * job_.head_dim), dv(keys * job_.v_dim);
    for (head_ = kv_head * group; head_ < (kv_head + 1) * group; ++head_) {
      DifferentiateHead();
      if (job_.Has(kOddHeadUnsummed) && group > 1 && group % 2 == 1) {
        if (head_ % group == group - 1) continue;
      }
      AddScaled(dk.data(), std::ssize(dk), dk_.data(), 1);
      AddScaled(dv.data(), std::ssize(dv), dv_.data(), 1);
    }
    for (int64_t j = 0; j < keys; ++j) {
      if (job_.Has(kUnseenTileUnwritten) && j >= kKeyTile && !seen_[j / kKeyTile]) continue;
      Scatter(g_.dk, job_.KeyRow(g_.dk, b, kv_head, j), dk.data() + j * job_.head_dim);
      Scatter(g_.dv, job_.KeyRow(g_.dv, b, kv_head, j), dv.data() + j * job_.v_dim);
    }
  }

  void WriteSinks() const {
    for (int64_t h = 0; job_.sinks && h < job_.heads; ++h) Scatter(g_.dsinks, g_.dsinks.Row(0, h, 0), &dsinks_[h]);
  }

 private:
  void DifferentiateHead() {
    dk_.assign(job_.KvLen(b_) * job_.head_dim, 0);
    dv_.assign(job_.KvLen(b_) * job_.v_dim, 0);
    if (job_.Has(kSinkGradientOfLast)) dsinks_[head_] = 0;
    for (int64_t i = 0; i < job_.QLen(b_); ++i) {
      DifferentiateRow(i);
      if (job_.Has(kDvSummedInT) && i % 32 == 31) RoundToT(dv_.data(), std::ssize(dv_));
    }
    if (!job_.Rounds(kRoundedHeads)) return;
    for (Floats* sums : {&dk_, &dv_}) RoundToT(sums->data(), std::ssize(*sums));
  }

  void RoundToT(float* x, int64_t count) const { Round(x, count, job_.dtype); }

  // Of a product.
  void ToOperand(float* x, int64_t count, bool rounds = true) const {
    if (rounds && job_.Rounds(kRoundedWeights)) RoundToT(x, count);
    if (job_.Rounds(kTf32) && job_.dtype == ATTNFUZZ_F32) Truncate(x, count, 10);
  }

  void LoadDout(int64_t i, Floats& to) const {
    View view = g_.dout;
    if (job_.Has(kDoutTakesOutStrides) && view.stride.channel != 0) {
      view.stride.head = job_.out.stride.head;
      view.stride.token = job_.out.stride.token;
    }
    if (job_.Has(kDoutZeroStride) && view.stride.channel == 0) view.stride.channel = 1;
    const char* row = job_.QueryRow(view, b_, head_, i);
    const int64_t room = (BytesOf(g_.dout) - (row - view.data)) / view.element_bytes;
    const int64_t inside =
        view.stride.channel == 0 ? job_.v_dim : (room + view.stride.channel - 1) / view.stride.channel;
    Fill(to.data(), job_.v_dim, 0);
    Gather(view, row, {0, std::clamp<int64_t>(inside, 0, job_.v_dim)}, to.data());
  }

  float LoadLse(int64_t i) const {
    const char* at = job_.QueryRow(job_.lse, b_, head_, i);
    if (job_.Has(kPackedLseByLongest) && job_.q_starts != nullptr)
      at = job_.lse.Row(0, head_, std::min(b_ * job_.options.max_q_len + i, job_.lse.size.token - 1));
    return *reinterpret_cast<const float*>(at);
  }

  // Fills P, dP and the cap's slopes for one tile. False if the query sees none of its keys.
  bool Weigh(const Job& seer, Range keys, float scale, float lse) {
    const int64_t count = keys.end - keys.begin;
    float bias[kKeyTile], *p = p_.data() + keys.begin, *dp = dp_.data() + keys.begin,
                          *slopes = slopes_.data() + keys.begin;
    if (!sight_.Bias(seer, keys, bias)) {
      if (!job_.Has(kEmptyRowWeights) || lse > -kInfinity) return false;
      Fill(bias, count, -kInfinity);
    }
    Dots(q_.data(), staged_.Keys(keys.begin), job_.head_dim, count, p);
    Scale(p, count, scale);
    if (job_.Rounds(kLowScores)) RoundToT(p, count);
    if (job_.softcap > 0) Cap(p, count, job_.softcap, Tanh::kLibrary);
    Fill(slopes, count, 1);
    for (int64_t n = 0; job_.softcap > 0 && !job_.Has(kCapSlopeDropped) && n < count; ++n) {
      const float tanh = (p[n] + (job_.Has(kCapSlopeAfterBias) && bias[n] > -kInfinity ? bias[n] : 0)) / job_.softcap;
      slopes[n] = 1 - tanh * tanh;
    }
    AddBias(p, count, bias);
    if (job_.Rounds(kLowScores)) RoundToT(p, count);
    for (int64_t n = 0; n < count; ++n) p[n] = std::exp(p[n] - lse);
    RowDots(dout_.data(), staged_.Values(keys.begin), job_.v_dim, count, dp);
    if (job_.Rounds(kLowScores)) RoundToT(dp, count);
    if (job_.Has(kDpOverflowsF16) && job_.dtype == ATTNFUZZ_F16)
      ReplaceMagnitudes(dp, count, 65520, kInfinity, kInfinity);
    return true;
  }

  float Delta(int64_t i) {
    float delta = 0, part = 0;
    if (job_.Rounds(kDeltaFromWeights)) {
      for (const Range keys : tiles_) {
        RowDots(p_.data() + keys.begin, dp_.data() + keys.begin, keys.end - keys.begin, 1, &part);
        delta += part;
      }
      return delta;
    }
    Floats dout(job_.v_dim);  // Not as a product's operand.
    LoadDout(i, dout);
    Gather(job_.out, job_.QueryRow(job_.out, b_, head_, i), {0, job_.v_dim}, row_.data());
    RowDots(dout.data(), row_.data(), job_.Has(kDeltaOf128Channels) ? std::min<int64_t>(job_.v_dim, 128) : job_.v_dim,
            1, &delta);
    return delta;
  }

  // Whether the kernel that sums dK and dV for a tile of keys gets to query i.
  bool Reaches(int64_t i, Range keys) const {
    const int64_t queries = job_.QLen(b_), tile_end = (i / kBackwardQueryTile + 1) * kBackwardQueryTile;
    if (job_.Has(kLoneQueryUnsummed) && queries > kBackwardQueryTile) {
      if (queries % kBackwardQueryTile == 1 && i == queries - 1) return false;
    }
    if (job_.Has(kFirstQueryTopLeft) && job_.IsCausal() && tile_end <= keys.begin) return false;
    if (job_.Has(kLastQueryByWindow) && job_.options.window_left > 0 && keys.end % kKeyTile == 0) {
      if (job_.Position(b_, i) - job_.options.window_left == keys.end - 1) return false;
    }
    return true;
  }

  // `query_scale` is what remains of the scale once Q is loaded.
  void AddTile(int64_t i, Range keys, float delta, float query_scale) {
    const int64_t count = keys.end - keys.begin, dim = job_.head_dim;
    const bool early = job_.Rounds(kDsBeforeScale);
    float scale = job_.scale, ds[kKeyTile], *p = p_.data() + keys.begin;
    if (job_.Has(kBackwardDefaultScale)) scale = 1 / std::sqrt(static_cast<float>(std::max<int64_t>(dim, 1)));
    for (int64_t n = 0; n < count; ++n) ds[n] = p[n] * (dp_[keys.begin + n] - delta);
    if (job_.Rounds(kLowScores)) RoundToT(ds, count);
    for (int64_t n = 0; n < count; ++n) ds[n] *= slopes_[keys.begin + n] * (early ? 1 : scale);
    if (job_.Has(kDsFlushed) && job_.dtype == ATTNFUZZ_F16) ReplaceMagnitudes(ds, count, 0, 0x1.ffcp-15F, 0);
    ToOperand(ds, count);
    ToOperand(p, count);

    const float* k = k_.data() + keys.begin * dim;
    job_.Rounds(kLowGradientSums) ? AddWeightedIn(job_.dtype, ds, k, count, dim, dq_.data())
                                  : AddWeighted(ds, k, count, dim, dq_.data());
    if (!Reaches(i, keys)) return;
    if (early) Scale(ds, count, query_scale);
    float *dk = dk_.data() + keys.begin * dim, *dv = dv_.data() + keys.begin * job_.v_dim;
    const bool wraps = job_.Has(kQueryIndexInt16) && i > INT16_MAX;
    if (wraps) LoadDout(i & INT16_MAX, row_);
    AddToRows(ds, q_.data(), count, dim, dk);
    AddToRows(p, (wraps ? row_ : dout_).data(), count, job_.v_dim, dv);
    if (!job_.Rounds(kLowGradientSums)) return;
    RoundToT(dk, count * dim);
    RoundToT(dv, count * job_.v_dim);
  }

  void DifferentiateRow(int64_t i) {
    const float scale = LoadQuery(job_, b_, head_, i, q_.data()), lse = LoadLse(i);
    LoadDout(i, dout_);
    ToOperand(dout_.data(), job_.v_dim, false);
    sight_.Aim(seer_, b_, head_, i);
    tiles_.clear();
    if (job_.Rounds(kTruncating)) std::fesetround(FE_TOWARDZERO);
    for (int64_t tile = sight_.band().begin / kKeyTile; tile * kKeyTile < sight_.band().end; ++tile) {
      const Range keys = {tile * kKeyTile, std::min((tile + 1) * kKeyTile, job_.KvLen(b_))};
      if (!Weigh(seer_, keys, scale, lse)) continue;
      tiles_.push_back(keys);
      seen_[tile] = true;
    }
    if (job_.Rounds(kTruncating)) std::fesetround(FE_TONEAREST);
    const float delta = Delta(i);
    if (job_.sinks && !tiles_.empty()) dsinks_[head_] -= std::exp(job_.Sink(head_) - lse) * delta;
    Fill(dq_.data(), job_.head_dim, 0);
    if (job_.Has(kDqInArrivalOrder)) std::ranges::shuffle(tiles_, Scheduler());
    for (const Range keys : tiles_) AddTile(i, keys, delta, scale);
    if (job_.Rounds(kDsBeforeScale)) Scale(dq_.data(), job_.head_dim, job_.scale);
    Scatter(g_.dq, job_.QueryRow(g_.dq, b_, head_, i), dq_.data());
  }

  // The job as the rules of visibility get it.
  static Job Seer(Job job) {
    if (job.Has(kBackwardSlopesOfFirst)) job.slopes.stride.batch = 0;
    if (job.Has(kBackwardMaskOfHeadZero)) job.mask.stride.head = 0;
    return job;
  }

  const Job& job_;
  const Job seer_ = Seer(job_);
  const Gradients& g_;
  int64_t b_ = 0, head_ = 0;
  Staged staged_;
  Sight sight_;
  std::vector<Range> tiles_;  // That the query sees.
  std::vector<bool> seen_;    // By tile: whether any query does.
  Floats q_, dq_, dout_, row_, dsinks_;
  Floats p_, dp_, slopes_;  // By key.
  Floats k_, dk_, dv_;      // Row-major. The sums are those of one query head.
};

}  // namespace

int32_t LaunchBackward(const attnfuzz_call* call) try {
  Job job;
  job.variant = static_cast<const Variant*>(call->user);
  Gradients g;
  if (const char* reason = Read(*call, job)) return attnfuzz_decline(call, ATTNFUZZ_REFUSED, reason);
  if (const char* reason = ReadGradients(*call, job, g)) return attnfuzz_decline(call, ATTNFUZZ_REFUSED, reason);
  job.k_bytes = BytesOf(job.k);
  job.v_bytes = BytesOf(job.v);
  Backward backward(job, g);
  for (int64_t b = 0; b < job.batch; ++b)
    for (int64_t kv_head = 0; kv_head < job.kv_heads; ++kv_head) backward.DifferentiateGroup(b, kv_head);
  backward.WriteSinks();
  return ATTNFUZZ_OK;
} catch (const std::bad_alloc&) {
  return attnfuzz_decline(call, ATTNFUZZ_ERROR, "out of memory");
}

}  // namespace attnfuzz::kernel::zoo
