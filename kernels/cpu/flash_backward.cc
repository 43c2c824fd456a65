// The flash kernel's backward pass. dQ of a tile of queries is summed over the keys, and dK and dV of a whole key head
// over those tiles, all in f32. The weights come from the saved LSE, and delta from the saved output.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tiler.h"

namespace attnfuzz::kernel {
namespace {

class FlashBackward : Tiler {
 public:
  FlashBackward(const Problem& p, Tiling tiling, const Gradients& g)
      : Tiler(p, tiling), g_(g), dsinks_(p.sinks ? p.heads : 0) {
    int64_t keys = 0;
    for (int64_t b = 0; b < p.batch; ++b) keys = std::max(keys, p.KvLen(b));
    step_.k_pitch = Padded(p.head_dim);
    step_.v_pitch = Padded(p.v_dim);
    float* next = Allocate((2 * most_rows_ + keys) * (step_.k_pitch + step_.v_pitch) + most_rows_ * kTileKeys);
    const auto take = [&](int64_t floats) { return std::exchange(next, next + floats); };
    for (float** matrix : {&step_.dq, &step_.q_rows}) *matrix = take(most_rows_ * step_.k_pitch);
    for (float** matrix : {&step_.dout, &step_.dout_rows}) *matrix = take(most_rows_ * step_.v_pitch);
    step_.dp = take(most_rows_ * kTileKeys);
    step_.dk = take(keys * step_.k_pitch);
    step_.dv = take(keys * step_.v_pitch);
  }

  void DifferentiateHead(int64_t b, int64_t kv_head) {
    const int64_t keys = p_.KvLen(b);
    std::fill_n(step_.dk, keys * step_.k_pitch, 0.0F);
    std::fill_n(step_.dv, keys * step_.v_pitch, 0.0F);
    ForEachQueryTile(b, kv_head, [&] {
      LoadRows();
      ForEachKeyTile({0, keys}, [&] { DifferentiateTile(p_, tile_, step_); });
      for (int64_t r = 0; r < tile_.layout.rows; ++r) {
        StoreRow(g_.dq, RowOf(g_.dq, r), step_.dq + tile_.layout.RowStart(r, p_.head_dim), tile_.layout.column_step());
      }
    });
    for (int64_t j = 0; j < keys; ++j) {
      StoreRow(g_.dk, p_.KeyRow(g_.dk, b, kv_head, j), step_.dk + j * step_.k_pitch);
      StoreRow(g_.dv, p_.KeyRow(g_.dv, b, kv_head, j), step_.dv + j * step_.v_pitch);
    }
  }

  void WriteSinks() const {
    for (int64_t h = 0; h < std::ssize(dsinks_); ++h) StoreRow(g_.dsinks, g_.dsinks.Row(0, h, 0), &dsinks_[h]);
  }

 private:
  char* RowOf(const View& view, int64_t r) const { return p_.QueryRow(view, tile_.b, rows_[r].head, rows_[r].query); }

  void LoadRows() {
    const int64_t rows = tile_.layout.rows, padded = tile_.layout.padded_rows();
    std::fill_n(step_.dq, padded * p_.head_dim, 0.0F);
    std::fill_n(step_.dout, padded * p_.v_dim, 0.0F);
    std::fill_n(step_.q_rows, rows * step_.k_pitch, 0.0F);
    std::fill_n(step_.dout_rows, rows * step_.v_pitch, 0.0F);
    std::fill_n(step_.lse, padded, -kHidden);
    std::fill_n(step_.delta, padded, 0.0F);
    for (int64_t r = 0; r < rows; ++r) {
      float *dout = step_.dout_rows + r * step_.v_pitch, lse = 0;
      LoadRow(p_.q, RowOf(p_.q, r), step_.q_rows + r * step_.k_pitch);
      LoadRow(g_.dout, RowOf(g_.dout, r), dout);
      LoadRow(p_.out, RowOf(p_.out, r), tile_.staged);
      LoadRow(p_.lse, RowOf(p_.lse, r), &lse);
      Place(r, dout, p_.v_dim, step_.dout);
      if (lse == kHidden) continue;  // It sees no key.
      step_.lse[r] = lse;
      step_.delta[r] = std::inner_product(dout, dout + p_.v_dim, tile_.staged, 0.0F);
      if (p_.sinks) dsinks_[rows_[r].head] -= std::exp(p_.Sink(rows_[r].head) - lse) * step_.delta[r];
    }
  }

  const Gradients& g_;
  BackwardStep step_;
  std::vector<float> dsinks_;
};

}  // namespace

void DifferentiateFlash(const Problem& p, Tiling tiling, const Gradients& g) {
  FlashBackward backward(p, tiling, g);
  for (int64_t b = 0; b < p.batch; ++b)
    for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head) backward.DifferentiateHead(b, kv_head);
  backward.WriteSinks();
}

}  // namespace attnfuzz::kernel
