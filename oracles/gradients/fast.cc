// The f64 oracle's backward pass on a key head. Its blocks are cut into parts by their number alone. Each part has its
// own sums, which are added in order, so the result does not depend on how many threads there are.
#include <algorithm>
#include <future>

#include "oracles/gradients/backward.h"
#include "oracles/gradients/memory.h"
#include "oracles/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "oracles/gradients/fast.cc"
#include <hwy/foreach_target.h>
// The rest must follow foreach_target.h.
#include <hwy/highway.h>

#include "oracles/gradients/block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::HWY_NAMESPACE {
namespace {

constexpr size_t kLeastPartBlocks = 16, kMostParts = 8;
constexpr OutputId kByKey[] = {kDk, kDv};

template <typename T>
class HeadGradients {
 public:
  HeadGradients(Backward& backward, std::span<const Block> blocks)
      : backward_(backward), blocks_(blocks), keys_(backward.attention.KvLen(blocks.front().batch)) {}

  void Run(size_t threads) {
    const size_t parts = std::clamp<size_t>(blocks_.size() / kLeastPartBlocks, 1, kMostParts);
    threads = std::min(threads, parts);
    auto& buffers = ThreadGradientMemory().key_sums;
    buffers.resize(std::max(buffers.size(), threads + 1));
    Share whole;
    std::vector<Share> shares(parts > 1 ? threads : 0);
    for (const Pass& pass : PassesOf(backward_.c)) {
      Begin(pass, whole, whole, buffers[0]);
      if (parts == 1) RunPart(pass, whole, 0, 1);
      for (size_t first = 0; parts > 1 && first < parts; first += threads) {
        const auto work = [&](size_t n) {
          shares[n].lines = {};
          Begin(pass, shares[n], whole, buffers[n + 1]);
          RunPart(pass, shares[n], first + n, parts);
        };
        std::vector<std::future<void>> others;
        for (size_t n = 1; n < std::min(threads, parts - first); ++n)
          others.push_back(std::async(std::launch::async, work, n));
        work(0);
        for (auto& other : others) other.get();
        for (size_t n = 0; n <= others.size(); ++n) Add(pass, shares[n], whole);
      }
    }
    for (size_t n = 0; n < std::size(kByKey); ++n) Write(kByKey[n], whole.sums[n]);
  }

 private:
  struct Share {
    std::array<std::vector<Line>, 2> lines;
    std::array<KeySums<T>, 2> sums;
  };

  int64_t PitchOf(OutputId output) const {
    return backward_.wanted[output] ? SumPitch<T>(backward_.attention.Width(kOutputs[output])) : 0;
  }

  void Begin(const Pass& pass, Share& share, const Share& whole, std::array<TripleBuffer, 2>& buffers) const {
    for (size_t n = 0; n < std::size(kByKey); ++n) {
      share.lines[n].resize(keys_);
      share.sums[n] = {buffers[n].Zeros<T>(pass.sums ? keys_ * PitchOf(kByKey[n]) : 0), share.lines[n].data(),
                       whole.lines[n].data()};
    }
  }

  void RunPart(const Pass& pass, const Share& share, size_t part, size_t parts) const {
    for (size_t n = part * blocks_.size() / parts; n < (part + 1) * blocks_.size() / parts; ++n) {
      backward_.options.poll();
      BlockGradients<T>(backward_, pass, blocks_[n], share.sums).Run();
    }
  }

  void Add(const Pass& pass, const Share& share, Share& whole) const {
    for (size_t n = 0; n < std::size(kByKey); ++n) {
      for (int64_t j = 0; j < keys_; ++j) {
        const Line &from = share.lines[n][j], &to = whole.lines[n][j];
        whole.lines[n][j] = {to.terms + from.terms, to.total + from.total, to.heavy + from.heavy};
      }
      const Triple<T> from = share.sums[n].sums, to = whole.sums[n].sums;
      const int64_t count = pass.sums ? keys_ * PitchOf(kByKey[n]) : 0;
      std::transform(to.exact, to.exact + count, from.exact, to.exact, std::plus());
      std::transform(to.errors, to.errors + count, from.errors, to.errors, std::plus());
      std::transform(to.tops, to.tops + count, from.tops, to.tops, std::plus());
    }
  }

  void Write(OutputId output, const KeySums<T>& from) const {
    const Block& first = blocks_.front();
    const int64_t channels = backward_.attention.Width(kOutputs[output]);
    const double factor = SumFactor<T>(std::ssize(blocks_) + int64_t{kMostParts});
    for (int64_t j = 0; backward_.wanted[output] && j < keys_; ++j) {
      const LineBudget formula = backward_.BudgetOf(output, first.batch, from.lines[j]);
      const Triple<T> sums = from.sums + j * PitchOf(output);
      const auto [exact, budget] = backward_.RowOf(output, first.batch, first.kv_head, j);
      std::copy_n(sums.exact, channels, exact);
      for (int64_t d = 0; d < channels; ++d)
        budget[d] = formula.Of(sums.exact[d], factor * sums.errors[d], factor * sums.tops[d]);
    }
  }

  Backward& backward_;
  const std::span<const Block> blocks_;
  const int64_t keys_;
};

// Only a linear rule keeps the slack of a size that was rounded up as small as it was, and the growth of `low-sums`
// passes the range of f32.
bool MayRound(const Backward& backward, const Block& block, double largest_key) {
  const Attention& a = backward.attention;
  const auto is_small = [](double x) { return x <= kLargestF32Input; };
  bool small = backward.c.scoring.IsLinear() && !backward.c.Has(kLowSums) && is_small(largest_key) &&
               is_small(std::fabs(a.Scale())) && is_small(static_cast<double>(std::max(a.head_dim(), a.v_dim())));
  const int64_t group = a.q_heads() / a.kv_heads();
  for (int64_t h = block.kv_head * group; small && h < (block.kv_head + 1) * group; ++h)
    for (const Tensor* tensor : {&a.q, &a.dout})
      small &= is_small(LargestOf(*tensor, block.batch, h, {0, a.QLen(block.batch)}));
  return small;
}

}  // namespace

void FastHeadGradientsImpl(Backward& backward, std::span<const Block> blocks, double largest_key, int threads) {
  if (MayRound(backward, blocks.front(), largest_key)) return HeadGradients<float>(backward, blocks).Run(threads);
  HeadGradients<double>(backward, blocks).Run(threads);
}

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnfuzz {

HWY_EXPORT(FastHeadGradientsImpl);

void FastHeadGradients(Backward& backward, std::span<const Block> blocks, double largest_key, int threads) {
  HWY_DYNAMIC_DISPATCH(FastHeadGradientsImpl)(backward, blocks, largest_key, threads);
}

GradientMemory& ThreadGradientMemory() {
  thread_local GradientMemory memory;
  return memory;
}

void TrimGradientMemory() {
  GradientMemory& memory = ThreadGradientMemory();
  memory.terms.Trim();
  for (auto& pair : memory.key_sums)
    for (TripleBuffer& buffer : pair) buffer.Trim();
}

}  // namespace attnfuzz
#endif
