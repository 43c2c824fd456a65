// The two matrix products in f64. Each gives the answer's product and the budget's, from the same tiles.
#pragma once

#include "oracles/cuda/view.cuh"

namespace attnfuzz::device {

inline constexpr int kColumns = kKeys, kDepth = 32;

// A thread's 4 x 4 elements of a product of kRows x kColumns.
class TileProduct {
 public:
  // Adds one step of kDepth. `left(row, depth)` gives a Pair, and `right(column, depth)` a number whose magnitude meets
  // the pair's bound. Neighbouring threads ask for neighbouring depths, or with kByColumn for neighbouring columns.
  template <bool kByColumn, typename Left, typename Right>
  __device__ __forceinline__ void Add(Left left, Right right) {
    __shared__ Pair lefts[kDepth][kRows + 1];  // The extra element spreads a column over the banks.
    __shared__ double rights[kDepth][kColumns + 1];
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kRows * kDepth; step += kThreads) {
      const int i = step + thread_;
      lefts[i % kDepth][i / kDepth] = left(i / kDepth, i % kDepth);
    }
#pragma unroll
    for (int step = 0; step < kColumns * kDepth; step += kThreads) {
      const int i = step + thread_;
      const int column = kByColumn ? i % kColumns : i / kDepth, depth = kByColumn ? i / kColumns : i % kDepth;
      rights[depth][column] = right(column, depth);
    }
    __syncthreads();
#pragma unroll 4
    for (int depth = 0; depth < kDepth; ++depth) {
#pragma unroll
      for (int r = 0; r < kEach; ++r) {
        const Pair x = lefts[depth][RowOf(r)];
#pragma unroll
        for (int c = 0; c < kEach; ++c) {
          const double y = rights[depth][ColumnOf(c)];
          sums_[r][c].value = fma(x.value, y, sums_[r][c].value);
          sums_[r][c].bound = fma(x.bound, fabs(y), sums_[r][c].bound);
        }
      }
    }
  }

  __device__ __forceinline__ void Store(Pair* to, int64_t row_stride, int64_t rows, int64_t columns) const {
#pragma unroll
    for (int r = 0; r < kEach; ++r) {
#pragma unroll
      for (int c = 0; c < kEach; ++c) {
        if (RowOf(r) < rows && ColumnOf(c) < columns) to[RowOf(r) * row_stride + ColumnOf(c)] = sums_[r][c];
      }
    }
  }

 private:
  static constexpr int kEach = 4, kAcross = kColumns / kEach;
  static_assert(kRows * kColumns == kThreads * kEach * kEach);

  __device__ __forceinline__ int RowOf(int r) const { return thread_ / kAcross + r * (kRows / kEach); }
  __device__ __forceinline__ int ColumnOf(int c) const { return thread_ % kAcross + c * kAcross; }

  const int thread_ = static_cast<int>(threadIdx.x);
  Pair sums_[kEach][kEach] = {};
};

// One thread block for each chunk.
template <DType kType>
__global__ void __launch_bounds__(kThreads, 3) MultiplyByKeys(const View call) {
  const Chunk chunk = call.chunks[blockIdx.x];
  const Block block = call.blocks[chunk.block];
  const Row* rows = call.slab_rows + block.first_row;
  const int64_t k_at = block.k_at + chunk.begin * call.k_strides[2];
  TileProduct product;
  for (int64_t d = 0; d < call.head_dim; d += kDepth) {
    product.Add<false>(
        [&](int row, int i) {
          const bool inside = row < block.rows && d + i < call.head_dim;
          const double q = inside ? Element<kType>(call.q, rows[row].q_at + d + i) : 0;
          return Pair{q, fabs(q)};
        },
        [&](int key, int i) {
          const bool inside = key < chunk.keys && d + i < call.head_dim;
          return inside ? Element<kType>(call.k, k_at + key * call.k_strides[2] + d + i) : 0;
        });
  }
  Pair* scores = call.scores + block.scores_at + (blockIdx.x - block.first_chunk) * kKeys;
  product.Store(scores, block.chunks * kKeys, block.rows, kKeys);
}

__host__ __device__ inline int64_t ChannelTiles(const Problem& call) { return (call.v_dim + kColumns - 1) / kColumns; }

// One thread block for each stretch and each tile of channels.
template <DType kType>
__global__ void __launch_bounds__(kThreads, 3) MultiplyByValues(const View call) {
  const int64_t index = blockIdx.x / ChannelTiles(call), first_channel = blockIdx.x % ChannelTiles(call) * kColumns;
  const Stretch stretch = call.stretches[index];
  const Block block = call.blocks[stretch.block];
  const int64_t channels = call.v_dim - first_channel, row_stride = block.chunks * kKeys;
  TileProduct product;
  for (int64_t n = stretch.first_chunk; n < stretch.first_chunk + stretch.chunks; ++n) {
    const Chunk chunk = call.chunks[n];
    const Pair* weights = call.scores + block.scores_at + (n - block.first_chunk) * kKeys;
    const int64_t v_at = block.v_at + chunk.begin * call.v_strides[2] + first_channel;
    for (int key = 0; key < chunk.keys; key += kDepth) {
      product.Add<true>([&](int row, int i) { return row < block.rows ? weights[row * row_stride + key + i] : Pair{}; },
                        [&](int channel, int i) {
                          const bool inside = channel < channels && key + i < chunk.keys;
                          return inside ? Element<kType>(call.v, v_at + (key + i) * call.v_strides[2] + channel) : 0;
                        });
    }
  }
  product.Store(call.partials + index * kRows * call.v_dim + first_channel, call.v_dim, block.rows, channels);
}

}  // namespace attnfuzz::device
