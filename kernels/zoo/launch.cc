// What a kernel's host code does: read the options, check the call, plan and launch.
#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <new>
#include <optional>
#include <thread>
#include <vector>

#include "kernels/common/read.h"
#include "kernels/zoo/memory.h"
#include "kernels/zoo/variant.h"

namespace attnfuzz::kernel::zoo {
namespace {

using enum Fault;

float DefaultScale(int64_t dim) { return 1 / std::sqrt(static_cast<float>(std::max<int64_t>(dim, 1))); }

void ReadScale(Job& job) {
  if (job.Has(kCapSkippedInDecode) && job.options.max_q_len == 1) {
    if (job.Group() > 1) job.softcap = 0;
  }
  if (job.options.has_scale != 0) {
    if (job.Has(kZeroScaleIsDefault) && job.scale == 0) job.scale = DefaultScale(job.head_dim);
    return;
  }
  if (job.Has(kDefaultScaleOne)) job.scale = 1;
  if (job.Has(kScaleFromVDim)) job.scale = DefaultScale(job.v_dim);
  if (job.Has(kScaleFromPaddedDim) && job.dtype != ATTNFUZZ_F32) {
    if (job.head_dim == 80) job.scale = DefaultScale(96);
  }
}

void ReadVisibility(Job& job) {
  attnfuzz_options& options = job.options;
  if (job.Has(kDecodeDropsWindow) && options.max_q_len == 1) {
    if (job.Group() > 1) options.window_left = -1;
  }
  if (job.Has(kMaskDropsCausal) && job.mask) options.causal = ATTNFUZZ_NOT_CAUSAL;
  if (job.Has(kCausalBottomRight) && job.IsCausal()) options.window_align = ATTNFUZZ_BOTTOM_RIGHT;
  if (job.Has(kWindowOneWider) && options.window_left >= 0) ++options.window_left;
  if (job.Has(kMaskAsQType) && job.mask.element_bytes == 2) {
    if (job.q.element_bytes == 2) job.mask.dtype = job.dtype;
  }
}

View::Axes DenseStrides(const View& view) {
  const int64_t row = view.size.channel, head = row * view.size.token;
  return {head * view.size.head, head, row, 1};
}

void ReadStrides(Job& job) {
  const bool batched = job.q_starts == nullptr;
  if (job.Has(kVTakesKStride) && job.v_dim == job.head_dim) job.v.stride.token = job.k.stride.token;
  if (job.Has(kLatentRowsDense) && job.v_in_k) {
    if (job.block_table != nullptr) job.v.stride.token = job.kv_heads * job.v.size.channel;
  }
  if (job.Has(kQInnerStride)) job.q.stride.channel = 1;
  if (job.Has(kZeroStrideIsUnset) && job.k.size.batch > 1) {
    if (job.k.stride.batch == 0) job.k.stride.batch = DenseStrides(job.k).batch;
  }
  if (job.Has(kOutAssumedDense) && batched && job.options.layout == ATTNFUZZ_BHSD) {
    job.out.stride = DenseStrides(job.out);
  }
  if (job.Has(kPackedLseTransposed) && !batched) job.lse.stride = {0, 1, job.heads, 0};
  if (job.Has(kPageStrideFromSlots) && job.block_table != nullptr && job.k.size.token > 1) {
    for (View* pool : {&job.k, &job.v}) pool->stride.batch = pool->size.token * pool->stride.token;
  }
  if (job.Has(kLastSequenceToEnd) && job.kv_starts != nullptr && job.batch == 1) job.kv_lens = nullptr;
  if (job.Has(kSelfAttentionStarts) && job.kv_starts != nullptr) {
    if (job.options.max_q_len == job.options.max_kv_len) job.kv_starts = job.q_starts;
  }
}

// The plan of the last call serves again while the shape stays.
void ReusePlan(Job& job) {
  struct CachedPlan {
    std::array<int64_t, 9> shape;
    float scale;
    View::Axes k_strides;
  };
  static std::optional<CachedPlan> plans[2];
  std::optional<CachedPlan>& plan = plans[job.Has(kPlanKeepsScale) ? 0 : 1];
  const std::array<int64_t, 9> shape = {job.options.form, job.dtype + 16 * job.k_coding.encoding,
                                        job.batch,        job.heads,
                                        job.kv_heads,     job.q.size.token,
                                        job.k.size.token, job.head_dim,
                                        job.v_dim};
  if (!plan || plan->shape != shape) {
    plan = {shape, job.scale, job.k.stride};
  } else if (job.Has(kPlanKeepsScale)) {
    job.scale = plan->scale;
  } else if (!job.new_k) {
    job.k.stride = plan->k_strides;
  }
}

// A check that is missing would let the kernel run out of bounds. This cuts the call down to what exists instead.
const char* Check(Job& job, std::vector<int32_t>& cut_lengths) {
  Problem checked = job;
  if (job.Has(kUncheckedVLength) && job.v.size.token > job.k.size.token) checked.v.size.token = job.k.size.token;
  if (job.Has(kUncheckedHeads) && job.kv_heads > 0 && job.heads > job.kv_heads) checked.kv_heads = 1;
  if (const char* reason = CheckShapes(checked)) return reason;
  if (job.Has(kCapacityOffByOne) && job.options.form == ATTNFUZZ_DECODE) {
    cut_lengths.assign(job.kv_lens, job.kv_lens + job.batch);
    for (int32_t& length : cut_lengths) {
      if (length - 1 == job.k.size.token) --length;
    }
    job.kv_lens = cut_lengths.data();
  }
  return CheckLengths(job);
}

bool FitsSharedMemory(const Job& job) {
  if (!job.Has(kSharedMemoryLimit) || job.options.max_q_len <= kQueryTile) return true;
  return kKeyTile * (job.head_dim + job.v_dim) * job.out.element_bytes <= 64 * 1024;
}

// The loader asks for a tile's worth of whole pages, and then waits until the next page has come.
void AwaitPages(const Job& job) {
  const int64_t page_size = job.k.size.token;
  if (page_size <= kKeyTile || job.options.max_kv_len <= page_size) return;
  for (int64_t loaded = 1; loaded < 2; loaded += kKeyTile / page_size) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace

int32_t Launch(const attnfuzz_call* call) try {
  Job job;
  job.variant = static_cast<const Variant*>(call->user);
  std::vector<int32_t> cut_lengths;
  if (const char* reason = Describe(*call, job)) return attnfuzz_decline(call, ATTNFUZZ_REFUSED, reason);
  if (const char* reason = Check(job, cut_lengths)) return attnfuzz_decline(call, ATTNFUZZ_REFUSED, reason);
  if (!FitsSharedMemory(job)) return attnfuzz_decline(call, ATTNFUZZ_ERROR, "launch failed: out of shared memory");

  if (job.options.max_kv_len == 0) {
    if (job.Has(kNoKeysEarlyReturn)) return ATTNFUZZ_OK;
    // Not every processor traps an integer division by zero, and a compiler may drop one.
    if (job.Has(kSplitCountDividesByZero)) std::raise(SIGFPE);
  }
  if (job.Has(kLargePageStalls) && job.block_table != nullptr) AwaitPages(job);

  const Problem given = job;
  Append(job);
  ReadScale(job);
  ReadVisibility(job);
  ReadStrides(job);
  if (job.Has(kPlanKeepsScale) || job.Has(kPlanKeepsStrides)) ReusePlan(job);
  job.k_bytes = BytesOf(given.k);
  job.v_bytes = BytesOf(given.v);
  Attend(job);
  return ATTNFUZZ_OK;
} catch (const std::bad_alloc&) {
  return attnfuzz_decline(call, ATTNFUZZ_ERROR, "out of memory");
}

}  // namespace attnfuzz::kernel::zoo
