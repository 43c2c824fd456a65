// The attention kernel. A block of four warps takes 64 rows through their keys, a tile at a time. V arrives while the
// scores are computed, and the next K while V is summed, so that each needs only one buffer.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/rows.cuh"

namespace attnfuzz::kernel::gpu {

template <bool kBf16, int kDim, bool kZoo>
class Block {
 public:
  static constexpr int kKeys = Tiles<kDim>::kKeys;

  __device__ __forceinline__ Block(const LaunchPlan& plan, const Assignment& work)
      : plan_(plan), work_(work), rows_(plan, work), share_(work.Share(kKeys)) {}

  __device__ __forceinline__ void Run() {
    const Problem& p = plan_.p;
    if (share_.begin < share_.end) {
      const auto query_row = [&](int row) { return work_.QueryRow(p.q, row); };
      tiles().q.Load(p.q, plan_.q_chunked, work_.rows, RoundUp(work_.rows), query_row);
      LoadKeys(tiles().k, p.k, plan_.k_chunked, share_.begin);
    }
    // Every row sees all of these positions.
    const Positions open = {work_.Visible(work_.rows - 1).begin, p.mask ? 0 : Min(work_.Visible(0).end, share_.end)};
    for (int first = share_.begin; first < share_.end; first += kKeys) {
      first >= open.begin&& first + kKeys <= open.end ? Step<true>(first) : Step<false>(first);
    }
    const int width = static_cast<int>(p.v_dim);
    if (rows_.busy()) rows_.Store(Has(Fault::kStorePastRow) ? width + width % 2 : width);
  }

 private:
  static __device__ __forceinline__ Tiles<kDim>& tiles() {
    return *reinterpret_cast<Tiles<kDim>*>(dynamic_shared_memory);
  }
  static __device__ __forceinline__ int RoundUp(int rows) { return (rows + 15) / 16 * 16; }
  __device__ __forceinline__ bool Has(Fault fault) const { return kZoo && plan_.fault == fault; }
  __device__ __forceinline__ int Count(int first) const { return Min(share_.end - first, kKeys); }

  // Reads no key past the share: unused slots may hold NaN, which a weight of 0 would not hide.
  __device__ __forceinline__ void LoadKeys(Tile<kKeys, kDim>& tile, const View& view, bool chunked, int first) const {
    const auto key_row = [&](int n) { return plan_.p.KeyRow(view, work_.b, work_.kv_head, work_.Key(first + n)); };
    const int count = Count(first);
    if (work_.linear() && chunked && count == kKeys) return tile.LoadWhole(view, key_row(0));
    tile.Load(view, chunked, count, Has(Fault::kStaleValueRows) ? count : RoundUp(count), key_row);
  }

  template <bool kWhole>
  __device__ __forceinline__ void Step(int first) {
    const int count = Count(first);
    const bool more = first + kKeys < share_.end;
    WaitForCopies();
    __syncthreads();  // K has arrived, and every warp is done with the last V.
    LoadKeys(tiles().v, plan_.p.v, plan_.v_chunked, first);
    if (rows_.busy()) rows_.template Score<kWhole>(tiles(), count);

    WaitForCopies();
    if (!(more && Has(Fault::kMissingBarrier))) __syncthreads();  // V has arrived, and every warp is done with K.
    if (more) LoadKeys(tiles().k, plan_.p.k, plan_.k_chunked, first + kKeys);
    if (!rows_.busy()) return;
    if (!kWhole) rows_.Hide({first, first + count});
    rows_.Exponentiate();
    rows_.template AddValues<kWhole>(tiles(), count);
  }

  const LaunchPlan& plan_;
  const Assignment& work_;
  WarpRows<kBf16, kDim> rows_;
  const Positions share_;
};

template <bool kBf16, int kDim, bool kZoo>
__global__ void __launch_bounds__(kThreads) Attend(const __grid_constant__ LaunchPlan plan) {
  const Assignment work(plan);
  if (work.rows > 0) Block<kBf16, kDim, kZoo>(plan, work).Run();
}

template <int kDim, bool kZoo>
Variant VariantFor(const Problem& p) {
  return {p.dtype == ATTNFUZZ_BF16 ? Attend<true, kDim, kZoo> : Attend<false, kDim, kZoo>, sizeof(Tiles<kDim>)};
}

}  // namespace attnfuzz::kernel::gpu
