// cuda.flash with one mistake each, of kinds that only a GPU kernel can make.
#include <iterator>

#include "kernels/cuda/attend.cuh"

namespace attnfuzz::kernel::gpu {
namespace {

constexpr int kWidestHead = 128;
constexpr int kSharedBytes = sizeof(Tiles<kWidestHead>);

__global__ void FillSharedMemory() {
  volatile auto* words = reinterpret_cast<uint64_t*>(dynamic_shared_memory);
  for (unsigned n = threadIdx.x; n < kSharedBytes / sizeof(uint64_t); n += blockDim.x) words[n] = ~uint64_t{0};
}

// Stands for whatever kernel ran before in a model: it leaves NaN in the shared memory of every multiprocessor.
cudaError_t RunPredecessor(cudaStream_t stream) {
  int device = 0, processors = 0;
  if (const auto error = cudaGetDevice(&device)) return error;
  if (const auto error = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device)) return error;
  if (const auto error =
          cudaFuncSetAttribute(FillSharedMemory, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes)) {
    return error;
  }
  const cudaLaunchConfig_t config = {4 * static_cast<unsigned>(processors), 32, kSharedBytes, stream};
  return cudaLaunchKernelEx(&config, FillSharedMemory);
}

template <Fault kFault>
int32_t Run(const attnfuzz_call* call) {
  if (kFault == Fault::kStaleValueRows) {
    const cudaError_t error = RunPredecessor(static_cast<cudaStream_t>(call->stream));
    if (error != cudaSuccess) return attnfuzz_decline(call, ATTNFUZZ_ERROR, cudaGetErrorString(error));
  }
  return Serve(call, {kWidestHead, VariantFor<kWidestHead, true>, 1, kFault});
}

}  // namespace
}  // namespace attnfuzz::kernel::gpu

const attnfuzz_plugin* attnfuzz_get_plugin() {
  using namespace attnfuzz::kernel::gpu;
  static const attnfuzz_kernel kKernels[] = {
      Descriptor<kWidestHead>("missing_barrier", Run<Fault::kMissingBarrier>),
      Descriptor<kWidestHead>("store_past_row", Run<Fault::kStorePastRow>),
      Descriptor<kWidestHead>("stale_shared_memory", Run<Fault::kStaleValueRows>),
      Descriptor<kWidestHead>("grid_limit", Run<Fault::kHeadsInGridY>),
      Descriptor<kWidestHead>("ok_plain", Run<Fault::kNone>)};
  static const attnfuzz_plugin kPlugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, std::size(kKernels), kKernels};
  return &kPlugin;
}
