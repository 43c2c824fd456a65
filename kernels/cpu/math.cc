#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/common/elements.h"
#include "kernels/cpu/kernels.h"

namespace attnfuzz::kernel {
namespace {

// One head of one sequence in f32, with room for a query's work.
struct Head {
  std::vector<float> k, v, query, scores, out;
};

// What every rule together adds to the scores of query i.
void FillBias(const Problem& p, int64_t b, int64_t h, int64_t i, std::vector<float>& bias) {
  const Range visible = p.Visible(b, i);
  bias.assign(p.KvLen(b), kHidden);
  const auto show = [&](int64_t begin, int64_t end) {
    for (int64_t j = std::max(begin, visible.begin); j < std::min(end, visible.end); ++j) bias[j] = 0;
  };
  if (!p.blocks && !p.indices) show(0, p.KvLen(b));
  for (int64_t n = 0; p.indices && n < p.indices.size.channel; ++n) show(p.KeyList(b, i)[n], p.KeyList(b, i)[n] + 1);
  for (int64_t n = 0; p.blocks && n < p.blocks.size.channel; ++n) {
    const int64_t block = p.KeptBlocks(b, h, i)[n];
    if (block != ATTNFUZZ_NO_BLOCK) show(block * p.options.block_k, (block + 1) * p.options.block_k);
  }
  for (int64_t j = visible.begin; p.slopes && j < visible.end; ++j)
    bias[j] -= p.Slope(b, h) * static_cast<float>(std::abs(p.Position(b, i) - j));
  if (!p.mask) return;
  WithChannels(p.mask, p.mask.Row(b, h, i), [&](auto mask) {
    for (int64_t j = visible.begin; j < visible.end; ++j) bias[j] = bias[j] == kHidden ? kHidden : bias[j] + mask(j);
  });
}

void AttendRow(const Problem& p, int64_t b, int64_t h, int64_t i, Head& head) {
  auto& [k, v, query, scores, out] = head;
  LoadQuery(p, b, h, i, query.data());
  FillBias(p, b, h, i, scores);

  const float sink = p.sinks ? p.Sink(h) : kHidden;
  float peak = sink;
  for (int64_t j = 0; j < std::ssize(scores); ++j) {
    if (scores[j] == kHidden) continue;
    const float dot = p.scale * std::inner_product(query.begin(), query.end(), k.begin() + j * p.head_dim, 0.0F);
    scores[j] += p.softcap > 0 ? p.softcap * std::tanh(dot / p.softcap) : dot;
    peak = std::max(peak, scores[j]);
  }

  float sum = sink == kHidden ? 0 : std::exp(sink - peak);
  std::ranges::fill(out, 0.0F);
  for (int64_t j = 0; j < std::ssize(scores); ++j) {
    if (scores[j] == kHidden) continue;
    const float weight = std::exp(scores[j] - peak);
    sum += weight;
    for (int64_t c = 0; c < p.v_dim; ++c) out[c] += weight * v[j * p.v_dim + c];
  }

  for (float& value : out) value = sum == 0 ? 0 : value / sum;
  const float lse = peak + std::log(sum);
  StoreRow(p.out, p.QueryRow(p.out, b, h, i), out.data());
  StoreRow(p.lse, p.QueryRow(p.lse, b, h, i), &lse);
}

void LoadKeys(const Problem& p, bool of_v, int64_t b, int64_t kv_head, std::vector<float>& to) {
  const int64_t width = of_v ? p.v_dim : p.head_dim;
  to.resize(p.KvLen(b) * width);
  for (int64_t j = 0; j < p.KvLen(b); ++j) LoadKey(p, of_v, b, kv_head, j, to.data() + j * width);
}

}  // namespace

void AttendMath(const Problem& p) {
  Head head{.query = std::vector<float>(p.head_dim), .out = std::vector<float>(p.v_dim)};
  for (int64_t b = 0; b < p.batch; ++b) {
    for (int64_t h = 0; h < p.heads; ++h) {
      LoadKeys(p, false, b, h / p.Group(), head.k);
      LoadKeys(p, true, b, h / p.Group(), head.v);
      for (int64_t i = 0; i < p.QLen(b); ++i) AttendRow(p, b, h, i, head);
    }
  }
}

}  // namespace attnfuzz::kernel
