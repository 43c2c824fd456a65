#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <set>
#include <string>
#include <vector>

extern __shared__ __align__(16) unsigned char dynamic_shared_memory[];

namespace attnfuzz::emulator {
namespace {

using testing::Each;
using testing::ElementsAre;

template <typename Body>
cudaError_t RunKernel(dim3 grid, dim3 threads, size_t shared_bytes, Body body) {
  const cudaLaunchConfig_t config = {grid, threads, shared_bytes};
  return cudaLaunchKernelEx(&config, +[](Body* run) { (*run)(); }, &body);
}

TEST(Emulator, SumsThroughShufflesSharedMemoryAndAtomics) {
  int total = 0;
  const auto sum = [&] {
    __shared__ int of_warp[4];
    int value = static_cast<int>(blockIdx.y * 128 + threadIdx.y * 32 + threadIdx.x);
    for (int flip = 16; flip > 0; flip /= 2) value += __shfl_xor_sync(~0U, value, flip);
    if (threadIdx.x == 5) of_warp[threadIdx.y] = value;
    EXPECT_EQ(__syncthreads_count(threadIdx.x == 5), 4);
    if (threadIdx.x == 0) atomicAdd(&total, of_warp[3 - threadIdx.y]);
  };
  ASSERT_EQ(RunKernel({1, 3}, {32, 4}, 0, sum), cudaSuccess);
  EXPECT_EQ(total, 383 * 384 / 2);
}

TEST(Emulator, EnforcesTheLimitsOfALaunch) {
  const auto idle = [] {};
  EXPECT_EQ(RunKernel(1, 1024, 48 << 10, idle), cudaSuccess);
  EXPECT_EQ(RunKernel(1, {32, 33}, 0, idle), cudaErrorInvalidConfiguration);
  EXPECT_EQ(RunKernel({1, 65536}, 1, 0, idle), cudaErrorInvalidConfiguration);
  EXPECT_EQ(RunKernel(0, 1, 0, idle), cudaErrorInvalidConfiguration);
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidConfiguration);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);

  void (*kernel)() = idle;
  const cudaLaunchConfig_t large = {1, 1, 163 << 10};
  EXPECT_EQ(cudaLaunchKernelEx(&large, kernel), cudaErrorInvalidValue);
  EXPECT_EQ(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 164 << 10),
            cudaErrorInvalidValue);
  EXPECT_EQ(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 163 << 10), cudaSuccess);
  EXPECT_EQ(cudaLaunchKernelEx(&large, kernel), cudaSuccess);
}

TEST(Emulator, StopsAKernelThatBreaksARuleAndRunsTheNext) {
  alignas(16) static const char kSource[32] = {};
  EXPECT_EQ(RunKernel(1, 32, 0, [] { threadIdx.x < 16 ? __syncwarp() : __syncthreads(); }), cudaErrorLaunchFailure);
  EXPECT_EQ(RunKernel(1, 1, 16, [] { ++dynamic_shared_memory[16]; }), cudaErrorIllegalAddress);
  EXPECT_EQ(RunKernel(1, 1, 16, [] { CopyAsync(dynamic_shared_memory + 16, kSource, 16); }), cudaErrorIllegalAddress);
  EXPECT_EQ(RunKernel(1, 1, 16, [] { CopyAsync(dynamic_shared_memory, kSource + 8, 16); }), cudaErrorMisalignedAddress);
  EXPECT_EQ(RunKernel(1, 64, 0, [] { threadIdx.x % 2 == 0 ? __syncthreads() : void(); }), cudaSuccess);
}

TEST(Emulator, LeavesSharedMemoryToTheNextBlock) {
  std::vector<int> seen;
  RunKernel(3, 1, 1, [&] { seen.push_back(std::exchange(dynamic_shared_memory[0], 10 + blockIdx.x)); });
  EXPECT_THAT(seen, ElementsAre(testing::_, 10, 11));
}

TEST(Emulator, TheSeedDecidesARace) {
  const auto last_writer = [](int seed) {
    setenv("CUDA_EMULATOR_SEED", std::to_string(seed).c_str(), 1);
    unsigned writer = 0;
    RunKernel(1, 128, 0, [&] { writer = threadIdx.x / 32; });
    unsetenv("CUDA_EMULATOR_SEED");
    return writer;
  };
  std::set<unsigned> writers;
  for (int seed = 0; seed < 40; ++seed) writers.insert(last_writer(seed));
  EXPECT_EQ(writers.size(), 4);
  EXPECT_EQ(last_writer(7), last_writer(7));
}

TEST(Emulator, ACopyArrivesWhenItsGroupIsAwaited) {
  alignas(16) static const char kSource[16] = {1, 2, 3};
  std::vector<int> seen;
  RunKernel(1, 1, 32, [&] {
    for (const int group : {0, 1}) {
      CopyAsync(dynamic_shared_memory + 16 * group, kSource, 2);
      CommitCopies();
    }
    for (const int left : {2, 1, 0}) {
      WaitForCopies(left);
      for (const int at : {1, 2, 17}) seen.push_back(dynamic_shared_memory[at]);
    }
  });
  EXPECT_THAT(seen, ElementsAre(255, 255, 255, 2, 0, 255, 2, 0, 2));
}

// The indices are written as the PTX ISA gives them, element by element, and not as the emulator derives them.
TEST(Emulator, FragmentsLieAsInThePtxIsa) {
  const auto a = [](int row, int k) { return static_cast<float>(row * 16 + k); };
  const auto b = [](int k, int column) { return static_cast<float>(k * 8 + column - 50); };
  const auto multiply = [&] {
    const int lane = Lane(), group = lane >> 2, in_group = lane % 4;
    uint32_t a_fragment[4] = {}, b_fragment[2] = {};
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8, k = in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0);
      a_fragment[i / 2] |= uint32_t{__float2half_rn(a(row, k)).bits} << 16 * (i & 1);
    }
    for (int i = 0; i < 4; ++i) {
      b_fragment[i / 2] |= uint32_t{__float2half_rn(b(in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0), group)).bits}
                           << 16 * (i & 1);
    }
    float sums[4] = {1, 1, 1, 1};
    MultiplyAdd(sums, a_fragment, b_fragment[0], b_fragment[1], false);
    for (int i = 0; i < 4; ++i) {
      for (int k = 0; k < 16; ++k) sums[i] -= a(i < 2 ? group : group + 8, k) * b(k, in_group * 2 + (i & 1));
    }
    EXPECT_THAT(sums, Each(1));

    // Rows of A and of B, both row-major in shared memory, must load as those same fragments.
    auto* a_rows = reinterpret_cast<__half*>(dynamic_shared_memory);
    __half* b_rows = a_rows + 256;
    for (int n = lane; n < 256; n += 32) a_rows[n] = __float2half_rn(a(n / 16, n % 16));
    for (int n = lane; n < 128; n += 32) b_rows[n] = __float2half_rn(b(n / 8, n % 8));
    uint32_t loaded[4];
    LoadMatrices(loaded, a_rows + lane % 16 * 16 + lane / 16 * 8, false);
    EXPECT_THAT(loaded, testing::ElementsAreArray(a_fragment));
    LoadMatrices(loaded, b_rows + lane % 16 * 8, true);
    EXPECT_THAT(loaded, ElementsAre(b_fragment[0], b_fragment[1], b_fragment[0], b_fragment[1]));
  };
  EXPECT_EQ(RunKernel(1, 32, 768, multiply), cudaSuccess);
}

}  // namespace
}  // namespace attnfuzz::emulator
