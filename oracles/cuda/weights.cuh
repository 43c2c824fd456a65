// From a row's products with K to its weights and their errors, and from their products with V to its budget. These
// follow the steps of oracles/budget.h, with one thread block for each row.
#pragma once

#include "oracles/cuda/view.cuh"

namespace attnfuzz::device {

// Every thread of the block gets the same bits.
template <typename Combine>
__device__ __forceinline__ double Reduce(double x, Combine combine) {
  __shared__ double of_warp[kThreads / 32];
  for (int distance = 16; distance > 0; distance /= 2) x = combine(x, __shfl_xor_sync(~0U, x, distance));
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  x = of_warp[0];
  for (int warp = 1; warp < kThreads / 32; ++warp) x = combine(x, of_warp[warp]);
  return x;
}

__device__ __forceinline__ double Sum(double x) {
  return Reduce(x, [](double a, double b) { return a + b; });
}

__device__ __forceinline__ double Largest(double x) {
  return Reduce(x, [](double a, double b) { return fmax(a, b); });
}

// One thread for each key of each head.
__global__ void SumKeys(const View call) {
  const int64_t key = int64_t{blockIdx.x} * kThreads + threadIdx.x, head = key / call.kv_len;
  if (head >= call.batch * call.kv_heads) return;
  const auto place = [&](const int64_t* strides) {
    return head / call.kv_heads * strides[0] + head % call.kv_heads * strides[1] + key % call.kv_len * strides[2];
  };
  double squares = 0;
  for (int64_t d = 0, at = place(call.v_strides); d < call.v_dim; ++d) {
    const double value = Element(call.dtype, call.v, at + d);
    squares += value * value;
  }
  call.value_squares[key] = squares;
  if (call.key_sums == nullptr) return;
  double sum = 0;
  for (int64_t d = 0, at = place(call.k_strides); d < call.head_dim; ++d)
    sum += fabs(Element(call.dtype, call.k, at + d));
  call.key_sums[key] = sum;
}

class RowWeigher {
 public:
  __device__ __forceinline__ explicit RowWeigher(const View& call)
      : call_(call), c_(call.arithmetic), row_(call.slab_rows[blockIdx.x]), block_(call.blocks[row_.block]) {}

  __device__ __forceinline__ void Run() {
    RowResult result = Inspect();
    if (result.tame && result.sees_key) {
      Normalize();
      Weigh();
      const RowBudget budget(c_, sums_);
      result.decided = budget.decided();
      result.lse = sums_.lse;
      result.lse_budget = budget.Lse();
    }
    if (threadIdx.x != 0) return;
    call_.results[row_.index] = result;
    call_.sums[blockIdx.x] = sums_;
  }

 private:
  using Formula = plain::KeyBudget<ScalarMath>;
  using Rule = plain::ScoreRule<ScalarMath>;

  struct Key {
    int64_t index;
    Pair* place;
    double bias;
    __device__ __forceinline__ bool seen() const { return bias != -HUGE_VAL; }
  };

  struct Weight {
    double p, high;
  };

  __device__ __forceinline__ bool Listed(int64_t block) const {
    const uint16_t* list = call_.lists + row_.list_at;
    int64_t low = 0, high = call_.list_size;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (list[middle * call_.list_stride] < block) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low < call_.list_size && list[low * call_.list_stride] == block;
  }

  __device__ __forceinline__ double Bias(int64_t key) const {
    if (key < row_.begin || key >= row_.end) return -HUGE_VAL;
    if (call_.lists != nullptr && !Listed(key / call_.block_k)) return -HUGE_VAL;
    return call_.mask == nullptr ? 0 : Element(call_.mask_dtype, call_.mask, row_.mask_at + key * call_.mask_stride);
  }

  // Visits this thread's places in the row. Those past the end of a chunk count as hidden keys.
  template <typename Visit>
  __device__ __forceinline__ void ForEachKey(Visit visit) const {
    const int64_t places = block_.chunks * kKeys;
    Pair* scores = call_.scores + block_.scores_at + (blockIdx.x - block_.first_row) * places;
    for (int64_t i = threadIdx.x; i < places; i += kThreads) {
      const Chunk chunk = call_.chunks[block_.first_chunk + i / kKeys];
      const int64_t key = chunk.begin + i % kKeys;
      visit(Key{key, scores + i, i % kKeys < chunk.keys ? Bias(key) : -HUGE_VAL});
    }
  }

  // Replaces a key's products by its score and that score's error, and returns its dot. Every later pass thus gets the
  // same bits, and finds the maximum again by equality.
  __device__ __forceinline__ double StoreScore(const Key& key, double query_sum) const {
    const double dot = key.place->value * c_.scoring.scale, size = key.place->bound * fabs(c_.scoring.scale);
    const double inputs = c_.Has(kPrescale) ? c_.scoring.QueryError(query_sum) +
                                                  c_.scoring.per_key * call_.key_sums[block_.first_key + key.index]
                                            : 0;
    const double score = Rule::Score(c_.scoring, dot, key.bias);
    *key.place = {score, Rule::Error(c_.scoring, dot, size, inputs, score, 0)};
    return dot;
  }

  __device__ __forceinline__ double Score(const Key& key) const { return key.place->value; }
  __device__ __forceinline__ double ScoreError(const Key& key) const {
    return key.place->bound + Rule::MaxError(sums_.max);
  }

  __device__ __forceinline__ Weight WeightOf(const Key& key) const {
    const double score = Score(key), log_p = score - sums_.max - log_sum_;
    const double error = dominant_ && score == sums_.max ? 0 : ScoreError(key) + sums_.shift;
    return {exp(log_p), Formula::High(log_p, error)};
  }

  // Classes the row, and finds its maximum.
  __device__ __forceinline__ RowResult Inspect() {
    constexpr double kWild = 1, kNanQuery = 2;
    double trouble = block_.tame_head ? 0 : kWild, query_sum = 0;
    for (int64_t d = threadIdx.x; d < call_.head_dim; d += kThreads) {
      const double size = fabs(Element(call_.dtype, call_.q, row_.q_at + d));
      if (!(size <= c_.limit)) trouble = fmax(trouble, size > c_.limit ? kWild : kNanQuery);
      query_sum += size;
    }
    if (c_.Has(kPrescale)) query_sum = Sum(query_sum);
    double keys = 0, max = -HUGE_VAL, max_dot = 0;
    ForEachKey([&](const Key& key) {
      if (!key.seen()) return;
      if (!(key.bias < HUGE_VAL)) trouble = fmax(trouble, kWild);
      keys += 1;
      max_dot = fmax(max_dot, fabs(StoreScore(key, query_sum)));
      max = fmax(max, Score(key));
    });
    sums_.keys = Sum(keys);
    sums_.max = Largest(max);
    trouble = Largest(trouble);
    return {sums_.keys > 0, trouble == 0, trouble == kNanQuery, false, 0, 0, Largest(max_dot), HUGE_VAL};
  }

  __device__ __forceinline__ void Normalize() {
    double sum = 0, shift = 0;
    ForEachKey([&](const Key& key) {
      if (!key.seen()) return;
      sum += exp(Score(key) - sums_.max);
      if (Score(key) == sums_.max) shift = ScoreError(key);
    });
    sum = Sum(sum);
    log_sum_ = log(sum);
    dominant_ = sum < 1 / kDominantAbove;
    sums_.lse = sums_.max + log_sum_;
    sums_.shift = dominant_ ? Largest(shift) : 0;
  }

  __device__ __forceinline__ Formula::SumGrowth Growth() const {
    double heavy_keys = 0;
    ForEachKey([&](const Key& key) { heavy_keys += key.seen() ? Formula::Heavy(c_, WeightOf(key).high) : 0; });
    return Formula::Growth(c_, sums_.keys, Sum(heavy_keys));
  }

  __device__ __forceinline__ void Weigh() {
    const Formula::SumGrowth growth = c_.Has(kLowSums) ? Growth() : Formula::SumGrowth{0, 0};
    const double underflow = Formula::Underflow(c_, sums_.shift);
    double all_unrounded = 0, moved = 0, walk = 0;
    ForEachKey([&](const Key& key) {
      if (!key.seen()) {
        *key.place = {};
        return;
      }
      const Weight weight = WeightOf(key);
      const double unrounded = Formula::Unrounded(weight.p, weight.high, sums_.keys, sums_.max);
      const double error = Formula::WeightError(c_, unrounded, weight.high, underflow);
      all_unrounded += unrounded;
      moved += error;
      walk += error * error * call_.value_squares[block_.first_key + key.index];
      *key.place = {weight.p, error + Formula::SumError(c_, weight.high, growth)};
    });
    sums_.unrounded = Sum(all_unrounded);
    sums_.moved = Sum(moved);
    sums_.walk = Sum(walk);
  }

  const View& call_;
  const Arithmetic& c_;
  const Row row_;
  const Block block_;
  RowSums sums_;
  double log_sum_ = 0;
  bool dominant_ = false;
};

// A row that is not live keeps its scores. What they give with V is never read.
__global__ void __launch_bounds__(kThreads) WeighRows(const View call) { RowWeigher(call).Run(); }

__global__ void __launch_bounds__(kThreads) WriteRows(const View call) {
  const Row row = call.slab_rows[blockIdx.x];
  const Block block = call.blocks[row.block];
  const bool live = call.results[row.index].tame && call.results[row.index].sees_key;
  const RowBudget budget(call.arithmetic, call.sums[blockIdx.x]);
  const Pair* partials = call.partials + (block.first_stretch * kRows + blockIdx.x - block.first_row) * call.v_dim;
  double squares = 0;
  for (int64_t d = threadIdx.x; d < call.v_dim; d += kThreads) {
    Pair sum = {};
    for (int64_t stretch = 0; live && stretch < block.stretches; ++stretch) {
      const Pair partial = partials[stretch * kRows * call.v_dim + d];
      sum.value += partial.value;
      sum.bound += partial.bound;
    }
    call.out[row.index * call.v_dim + d] = sum.value;
    call.budget[row.index * call.v_dim + d] = live ? budget.Out(sum.value, sum.bound) : 0;
    squares += sum.value * sum.value;
  }
  if (!live || !block.row_budgets) return;  // For all the threads alike.
  const double length = sqrt(Sum(squares));
  if (threadIdx.x == 0) call.results[row.index].row_budget = budget.Length(length, static_cast<double>(call.v_dim));
}

}  // namespace attnfuzz::device
