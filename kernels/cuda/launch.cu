#include <algorithm>
#include <new>
#include <vector>

#include "kernels/common/read.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/rows.cuh"

namespace attnfuzz::kernel::gpu {
namespace {

constexpr int64_t kMostBlocks = 0x7FFFFFFF;
constexpr int64_t kCopyBlocks = 4096;  // Enough to fill a GPU. The append and the merge loop over what is left.

struct Refusal {
  const char* reason;
};

void Refuse(const char* reason) {
  if (reason != nullptr) throw Refusal{reason};
}

void Check(cudaError_t error) {
  if (error != cudaSuccess) throw error;
}

int64_t Ceil(int64_t count, int64_t step) { return (count + step - 1) / step; }

__device__ int64_t FirstWarp() { return (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32; }
__device__ int64_t Warps() { return int64_t{gridDim.x} * kThreads / 32; }

__device__ void CopyRow(const View& from, const char* source, const View& to, char* target) {
  for (int64_t c = threadIdx.x % 32; c < from.size.channel; c += 32) {
    reinterpret_cast<uint16_t*>(target)[c * to.stride.channel] =
        reinterpret_cast<const uint16_t*>(source)[c * from.stride.channel];
  }
}

// A warp for each new token of each head.
__global__ void Append(const __grid_constant__ Problem p) {
  const int64_t tokens = p.q.size.token;
  for (int64_t n = FirstWarp(); n < p.batch * p.kv_heads * tokens; n += Warps()) {
    const int64_t i = n % tokens, head = n / tokens % p.kv_heads, b = n / tokens / p.kv_heads;
    const int64_t slot = p.KvLen(b) - tokens + i;
    CopyRow(p.new_k, p.new_k.Row(b, head, i), p.k, p.k.Row(b, head, slot));
    CopyRow(p.new_v, p.new_v.Row(b, head, i), p.v, p.v.Row(b, head, slot));
  }
}

__device__ void MergeRow(const LaunchPlan& plan, int64_t b, int64_t head, int64_t i) {
  const Problem& p = plan.p;
  const float* partials = plan.Partial(b, head, i);
  const int64_t step = plan.PartialFloats(), end = plan.splits * step;
  float peak = kHidden;
  for (int64_t at = 0; at < end; at += step) peak = fmaxf(peak, partials[at]);
  const auto total = [&](int64_t field) {
    float sum = 0;
    for (int64_t at = 0; at < end; at += step) sum += Weight(partials[at], FinitePeak(peak)) * partials[at + field];
    return sum;
  };
  const float sum = total(1);
  auto* row = reinterpret_cast<uint16_t*>(p.QueryRow(p.out, b, head, i));
  for (int64_t c = threadIdx.x % 32; c < p.v_dim; c += 32) {
    const float out = total(2 + c) * Reciprocal(sum);
    const uint32_t pair = p.dtype == ATTNFUZZ_BF16 ? Pack<true>(out, 0) : Pack<false>(out, 0);
    row[c * p.out.stride.channel] = static_cast<uint16_t>(pair);
  }
  if (threadIdx.x % 32 == 0) *reinterpret_cast<float*>(p.QueryRow(p.lse, b, head, i)) = peak + logf(sum);
}

// A warp for each query of each head.
__global__ void Merge(const __grid_constant__ LaunchPlan plan, int64_t queries) {
  const Problem& p = plan.p;
  for (int64_t n = FirstWarp(); n < p.batch * p.heads * queries; n += Warps()) {
    const int64_t i = n % queries, head = n / queries % p.heads, b = n / queries / p.heads;
    if (i < p.QLen(b)) MergeRow(plan, b, head, i);
  }
}

// Checks the lengths and the block table on copies in host memory, and gives the most queries in a sequence.
int64_t CheckLengthsOnHost(Problem p, cudaStream_t stream) {
  std::vector<std::vector<int32_t>> copies;
  for (const int32_t** indices : {&p.q_lens, &p.kv_lens, &p.q_starts, &p.kv_starts, &p.block_table}) {
    const int64_t count = p.batch * (indices == &p.block_table ? p.pages_per_sequence : 1);
    if (*indices == nullptr || count == 0) continue;
    int32_t* copy = copies.emplace_back(count).data();
    Check(cudaMemcpyAsync(copy, *indices, count * sizeof(int32_t), cudaMemcpyDeviceToHost, stream));
    *indices = copy;
  }
  if (!copies.empty()) Check(cudaStreamSynchronize(stream));
  Refuse(CheckLengths(p));
  int64_t queries = 0;
  for (int64_t b = 0; b < p.batch; ++b) {
    if (p.KvLen(b) > kMostKeys) Refuse("a sequence has more than 2^30 keys");
    queries = std::max(queries, p.QLen(b));
  }
  return queries;
}

bool IsChunked(const View& view) {
  const int64_t multiples = view.size.channel | view.stride.batch | view.stride.head | view.stride.token;
  return view.size.channel > 0 && view.stride.channel == 1 && multiples % 8 == 0 &&
         reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
}

// Kept between calls, because allocating would take longer than most of them.
float* Scratch(int64_t floats) {
  static float* memory = nullptr;
  static int64_t capacity = 0;
  if (floats > capacity) {
    Check(cudaFree(memory));
    memory = nullptr;
    capacity = 0;
    Check(cudaMalloc(&memory, floats * sizeof(float)));
    capacity = floats;
  }
  return memory;
}

// For a call that has a query and a head.
LaunchPlan MakePlan(const Problem& p, int64_t queries, const Recipe& recipe) {
  LaunchPlan plan = {p, recipe.fault, IsChunked(p.q), IsChunked(p.k), IsChunked(p.v), IsChunked(p.out)};
  plan.tile_heads = p.blocks ? 1 : p.Group();
  const int64_t rows = queries * plan.tile_heads, head_groups = p.heads / plan.tile_heads;
  plan.band_rows = p.blocks ? std::min(p.options.block_q, rows) : rows;
  const int64_t tiles_per_band = Ceil(plan.band_rows, kTileRows), tiles = Ceil(rows, plan.band_rows) * tiles_per_band;
  if (tiles > kMostBlocks / recipe.splits / head_groups / p.batch) Refuse("the call needs 2^31 blocks or more");
  plan.tiles_per_band = static_cast<unsigned>(tiles_per_band);
  plan.tiles = static_cast<unsigned>(tiles);
  plan.head_groups = static_cast<unsigned>(head_groups);
  plan.splits = static_cast<unsigned>(recipe.splits);
  if (recipe.splits > 1) {
    plan.partials = Scratch(p.q.size.batch * p.q.size.token * p.heads * recipe.splits * plan.PartialFloats());
  }
  return plan;
}

template <typename... Parameters, typename... Arguments>
void LaunchWarps(void (*kernel)(Parameters...), int64_t warps, cudaStream_t stream, const Arguments&... arguments) {
  const auto blocks = static_cast<unsigned>(std::min(Ceil(warps, kThreads / 32), kCopyBlocks));
  const cudaLaunchConfig_t config = {blocks, kThreads, 0, stream};
  if (blocks > 0) Check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

void LaunchAttention(const LaunchPlan& plan, const Variant& variant, cudaStream_t stream) {
  // Only x can count past 65,535.
  const unsigned per_group = plan.tiles * plan.splits, groups = plan.head_groups * static_cast<unsigned>(plan.p.batch);
  const dim3 grid = plan.fault == Fault::kHeadsInGridY ? dim3(per_group, groups) : dim3(per_group * groups);
  const cudaLaunchConfig_t config = {grid, kThreads, static_cast<size_t>(variant.shared_bytes), stream};
  Check(cudaFuncSetAttribute(variant.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, variant.shared_bytes));
  Check(cudaLaunchKernelEx(&config, variant.kernel, plan));
}

void Run(const attnfuzz_call& call, const Recipe& recipe) {
  Problem p;
  Refuse(Describe(call, p));
  Refuse(CheckShapes(p));
  if (p.dtype == ATTNFUZZ_F32) Refuse("q must be f16 or bf16");
  if (std::max(p.head_dim, p.v_dim) > recipe.widest_head) Refuse("the head size is beyond the kernel's domain");
  const auto stream = static_cast<cudaStream_t>(call.stream);
  const int64_t queries = CheckLengthsOnHost(p, stream), rows = p.batch * p.heads * queries;
  const LaunchPlan plan = rows > 0 ? MakePlan(p, queries, recipe) : LaunchPlan{};

  if (p.new_k) LaunchWarps(Append, p.batch * p.kv_heads * queries, stream, p);
  if (rows > 0) LaunchAttention(plan, recipe.choose(p), stream);
  if (recipe.splits > 1) LaunchWarps(Merge, rows, stream, plan, queries);
}

}  // namespace

int32_t Serve(const attnfuzz_call* call, const Recipe& recipe) {
  try {
    Run(*call, recipe);
    return ATTNFUZZ_OK;
  } catch (const Refusal& refusal) {
    return attnfuzz_decline(call, ATTNFUZZ_REFUSED, refusal.reason);
  } catch (const cudaError_t& error) {
    return attnfuzz_decline(call, ATTNFUZZ_ERROR, cudaGetErrorString(error));
  } catch (const std::bad_alloc&) {
    return attnfuzz_decline(call, ATTNFUZZ_ERROR, "out of host memory");
  }
}

}  // namespace attnfuzz::kernel::gpu
