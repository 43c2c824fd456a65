// Q, K and V in shared memory, and the ways that they get there.
#pragma once

#include "kernels/cuda/plan.cuh"
#include "kernels/cuda/ptx.cuh"

namespace attnfuzz::kernel::gpu {

// Rows of kDim channels. Channels past the tensor's, and rows past the last, hold zeros.
template <int kRows, int kDim>
struct alignas(16) Tile {
  static constexpr int kChunks = kDim / 8, kRowsAtOnce = kThreads / kChunks;

  // Starts to fill the tile from rows one stride apart, which must all exist and be chunked.
  __device__ __forceinline__ void LoadWhole(const View& view, const char* first_row) {
    const int row = static_cast<int>(threadIdx.x / kChunks), column = static_cast<int>(threadIdx.x % kChunks * 8);
    const bool inside = column < view.size.channel;
    const char* from = first_row + 2 * (row * view.stride.token + (inside ? column : 0));
#pragma unroll
    for (int n = 0; n < kRows; n += kRowsAtOnce) {
      CopyAsync(&at[row + n][column], from, inside ? 16 : 0);
      from += 2 * kRowsAtOnce * view.stride.token;
    }
  }

  // Starts to fill the tile from `count` rows that lie anywhere, with any strides, and zeros up to row `padded`.
  template <typename RowAt>
  __device__ __forceinline__ void Load(const View& view, bool chunked, int count, int padded, RowAt row_at) {
    const int column = static_cast<int>(threadIdx.x % kChunks * 8);
#pragma unroll 1
    for (int row = static_cast<int>(threadIdx.x / kChunks); row < padded; row += kRowsAtOnce) {
      uint16_t* to = &at[row][column];
      if (row >= count || column >= view.size.channel) {
        *reinterpret_cast<uint4*>(to) = {0, 0, 0, 0};
        continue;
      }
      const auto* from = reinterpret_cast<const uint16_t*>(row_at(row)) + column * view.stride.channel;
      if (chunked) {
        CopyAsync(to, from, 16);
        continue;
      }
#pragma unroll
      for (int c = 0; c < 8; ++c) to[c] = column + c < view.size.channel ? from[c * view.stride.channel] : 0;
    }
  }

  // The 16 spare bytes put the eight rows of a matrix in different banks.
  uint16_t at[kRows][kDim + 8];
};

template <int kDim>
struct Tiles {
  static constexpr int kKeys = kDim <= 128 ? 64 : 32;  // The widest heads leave few registers for scores.

  Tile<kTileRows, kDim> q;
  Tile<kKeys, kDim> k, v;
};

}  // namespace attnfuzz::kernel::gpu
