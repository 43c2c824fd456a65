#include <algorithm>
#include <iterator>

#include "kernels/common/splits.h"
#include "kernels/cuda/attend.cuh"

namespace attnfuzz::kernel::gpu {
namespace {

constexpr int64_t kWidestHead = 256;

Variant Choose(const Problem& p) {
  const int64_t width = std::max(p.head_dim, p.v_dim);
  return width <= 64 ? VariantFor<64, false>(p) : width <= 128 ? VariantFor<128, false>(p) : VariantFor<256, false>(p);
}

int32_t RunFlash(const attnfuzz_call* call) { return Serve(call, {kWidestHead, Choose}); }

int32_t RunSplit(const attnfuzz_call* call) {
  const std::optional<int64_t> splits = ReadSplits(call);
  return splits ? Serve(call, {kWidestHead, Choose, *splits}) : attnfuzz_decline(call, ATTNFUZZ_REFUSED, kBadSplits);
}

}  // namespace
}  // namespace attnfuzz::kernel::gpu

const attnfuzz_plugin* attnfuzz_get_plugin() {
  using namespace attnfuzz::kernel::gpu;
  static const attnfuzz_kernel kKernels[] = {Descriptor<kWidestHead>("flash", RunFlash),
                                             Descriptor<kWidestHead>("split", RunSplit)};
  static const attnfuzz_plugin kPlugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, std::size(kKernels), kKernels};
  return &kPlugin;
}
