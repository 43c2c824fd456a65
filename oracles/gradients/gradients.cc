#include "oracles/gradients/gradients.h"

#include <algorithm>
#include <atomic>
#include <future>

#include "oracles/block_order.h"
#include "oracles/gradients/backward.h"
#include "oracles/rows.h"
#include "oracles/sample.h"

namespace attnfuzz {
namespace {

constexpr double kBackwardSlowdown = 3;  // Against the forward pass.

std::vector<std::span<const Block>> ByKeyHead(std::span<const Block> blocks) {
  std::vector<std::span<const Block>> heads;
  for (auto first = blocks.begin(); first != blocks.end();) {
    const auto end = std::find_if(first, blocks.end(), [&](const Block& block) {
      return block.batch != first->batch || block.kv_head != first->kv_head;
    });
    heads.emplace_back(std::exchange(first, end), end);
  }
  return heads;
}

}  // namespace

void ExpectGradients(const Attention& attention, const Expected& forward, OutputSet wanted,
                     const OracleOptions& options, std::array<ExpectedGradient, kOutputCount>& gradients) {
  Backward backward(attention, forward, wanted, options, gradients);
  std::vector<Block> blocks;
  if (!forward.rows.empty())
    ForEachBlock(attention, forward.rows, kBlockRows, [&](const Block& block) { blocks.push_back(block); });
  const std::vector<std::span<const Block>> heads = ByKeyHead(blocks);

  const double work = static_cast<double>(forward.rows.size() + 8 * heads.size()) * KeyWork(attention) *
                      static_cast<double>(attention.k.shape[2]) * kBackwardSlowdown *
                      (options.exact ? kExactSlowdown : 1);
  const auto threads = static_cast<size_t>(std::clamp<double>(work / kWorkPerThread, 1, std::max(options.threads, 1)));
  // Threads that no head is left for help within the heads.
  const size_t across = std::clamp<size_t>(heads.size(), 1, threads);
  std::atomic<size_t> next = 0;
  const auto work_through = [&] {
    for (size_t n = next++; n < heads.size(); n = next++) {
      const std::optional<double> largest = backward.LargestKey(heads[n].front());
      if (largest && options.exact) ExactHeadGradients(backward, heads[n]);
      if (largest && !options.exact)
        FastHeadGradients(backward, heads[n], *largest, static_cast<int>(threads / across));
      backward.EndHead(heads[n], largest.has_value());
    }
    TrimGradientMemory();
  };
  std::vector<std::future<void>> others;
  while (others.size() + 1 < across) others.push_back(std::async(std::launch::async, work_through));
  work_through();
  for (auto& other : others) other.get();
  backward.EndCall();
}

std::vector<GradientTerm> TermsOf(const Attention& attention, const Expected& expected,
                                  const GradientElement& element) {
  const auto [b, h, token, channel] = element.index;
  const bool of_sinks = element.output == kDsinks;
  std::vector<GradientTerm> terms;
  for (size_t index = 0; index < expected.rows.size(); ++index) {
    ExpectedRow row = expected.rows[index];
    if (!row.live || (of_sinks ? row.head : row.batch) != b) continue;
    if (of_sinks) {
      terms.push_back({index, -1, attention.Sink(row.head)});
    } else if (element.output == kDq) {
      if (row.head != h || row.query != token) continue;
      for (const auto [key, bias] : InspectRow(attention, true, row)) terms.push_back({index, key, bias});
    } else if (attention.KvHead(row.head) == h) {
      double bias = 0;
      attention.Bias(b, row.head, row.query, {token, token + 1}, &bias);
      terms.push_back({index, token, bias});
    }
  }
  std::erase_if(terms, [](const GradientTerm& term) { return term.bias == -kInfinity; });
  return terms;
}

double AuditWork(const Attention& attention, const GradientElement& element) {
  const int64_t b = element.index[0], rows = attention.batch() * attention.q_heads() * attention.q.shape[2];
  const int64_t terms = element.output == kDsinks ? attention.batch() * attention.q.shape[2]
                        : element.output == kDq   ? attention.KvLen(b)
                                                  : attention.QLen(b) * attention.q_heads() / attention.kv_heads();
  return static_cast<double>(terms + 1) * KeyWork(attention) * kExactSlowdown + static_cast<double>(rows);
}

}  // namespace attnfuzz
