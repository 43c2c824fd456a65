#include "tests/cuda_emulator/block.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "tests/cuda_emulator/fiber.h"

namespace {
// This much after the shared memory that a launch asked for must stay as it is.
constexpr size_t kWatchedBytes = 1024;
}  // namespace

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
alignas(16) thread_local unsigned char dynamic_shared_memory[attnfuzz::emulator::kMostSharedBytes + kWatchedBytes];

namespace attnfuzz::emulator {
namespace {

void RunThreads();

struct Copy {
  void* to;
  std::array<char, 16> bytes;
  int64_t group;
};

struct Thread {
  std::unique_ptr<Fiber> fiber = std::make_unique<Fiber>(RunThreads);
  uint3 index = {};
  unsigned mask = 0;  // With `step`, what it waits for in Converge.
  WarpStep step = nullptr;
  std::vector<Copy> copies;
  int64_t groups = 0;
};

// Each set has one bit for a lane. A live lane that is neither ready nor converging waits at the block's barrier.
struct Warp {
  unsigned live = 0, ready = 0, converging = 0;
  bool descending = false;
  void* operands[32] = {};
};

struct Block {
  const std::function<void()>* body = nullptr;
  unsigned char* shared = nullptr;
  size_t shared_bytes = 0;
  std::minstd_rand random;
  cudaError_t error = cudaSuccess;

  Fiber host;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  int running = 0;
  int votes = 0, last_votes = 0;
} block;

Thread& Self() { return block.threads[block.running]; }

void Report(cudaError_t error, const char* cause) {
  std::fprintf(stderr, "CUDA emulator: %s, in block (%u, %u, %u)\n", cause, blockIdx.x, blockIdx.y, blockIdx.z);
  block.error = error;
}

// Any warp that has a ready lane, or -1.
int DrawWarp() {
  const size_t count = block.warps.size(), first = block.random() % count;
  for (size_t n = 0; n < count; ++n) {
    if (block.warps[(first + n) % count].ready != 0) return static_cast<int>((first + n) % count);
  }
  return -1;
}

// With no lane ready, either all wait at the barrier, or some wait for lanes that will never come.
int OpenBarrier() {
  if (std::ranges::any_of(block.warps, [](const Warp& warp) { return warp.converging != 0; })) {
    Report(cudaErrorLaunchFailure, "deadlock: the lanes of a warp wait at different places");
    return -1;
  }
  for (Warp& warp : block.warps) warp.ready = warp.live;
  block.last_votes = std::exchange(block.votes, 0);
  return DrawWarp();
}

// The thread to run next, in warp `w` for as long as that can go on, or the host once none is left.
Fiber& Choose(int w) {
  if (block.warps[w].ready == 0) w = DrawWarp();
  if (w < 0) w = OpenBarrier();
  if (w < 0) return block.host;
  Warp& warp = block.warps[w];
  const int lane = warp.descending ? 31 - std::countl_zero(warp.ready) : std::countr_zero(warp.ready);
  warp.ready &= ~(1U << lane);
  block.running = 32 * w + lane;
  threadIdx = Self().index;
  return *Self().fiber;
}

void Yield() {
  Fiber& self = *Self().fiber;
  self.SwitchTo(Choose(block.running / 32));
}

// Takes the step that thread `waiter` waits for, if all the live lanes of its mask wait for the same.
void TryStep(int waiter) {
  Warp& warp = block.warps[waiter / 32];
  const Thread& thread = block.threads[waiter];
  const unsigned lanes = thread.mask & warp.live;
  if ((warp.converging & lanes) != lanes) return;
  void* operands[32] = {};
  for (unsigned rest = lanes; rest != 0; rest &= rest - 1) {
    const int lane = std::countr_zero(rest);
    const Thread& other = block.threads[waiter / 32 * 32 + lane];
    if (other.step != thread.step || other.mask != thread.mask) return;
    operands[lane] = warp.operands[lane];
  }
  thread.step(operands);
  warp.converging &= ~lanes;
  warp.ready |= lanes;
}

// A fiber serves the thread of its number in one block after another.
void RunThreads() {
  for (;;) {
    (*block.body)();
    Warp& warp = block.warps[block.running / 32];
    warp.live &= ~(1U << Lane());
    for (int lane = 0; lane < 32; ++lane) {
      if ((warp.converging >> lane & 1) != 0) TryStep(block.running / 32 * 32 + lane);
    }
    Yield();
  }
}

void PrepareThreads() {
  const unsigned count = blockDim.x * blockDim.y * blockDim.z;
  if (block.threads.size() < count) block.threads.resize(count);
  block.warps.assign((count + 31) / 32, {});
  for (unsigned n = 0; n < count; ++n) {
    block.threads[n].index = {n % blockDim.x, n / blockDim.x % blockDim.y, n / blockDim.x / blockDim.y};
    block.threads[n].copies.clear();
    block.warps[n / 32].live |= 1U << n % 32;
  }
  for (Warp& warp : block.warps) {
    warp.ready = warp.live;
    warp.descending = block.random() % 2 == 0;
  }
}

}  // namespace

cudaError_t RunBlock(const std::function<void()>& thread, size_t shared_bytes, uint64_t seed) {
  thread_local bool used = false;
  if (!std::exchange(used, true)) std::memset(dynamic_shared_memory, 0xFF, sizeof(dynamic_shared_memory));
  block.body = &thread;
  block.shared = dynamic_shared_memory;
  block.shared_bytes = shared_bytes;
  block.error = cudaSuccess;
  block.votes = 0;
  block.random.seed(seed * 0x9E3779B97F4A7C15 >> 33);
  PrepareThreads();

  unsigned char watched[kWatchedBytes];
  std::memcpy(watched, block.shared + shared_bytes, kWatchedBytes);
  block.host.SwitchTo(Choose(DrawWarp()));
  if (std::memcmp(watched, block.shared + shared_bytes, kWatchedBytes) != 0) {
    Report(cudaErrorIllegalAddress, "a write past the end of shared memory");
  }
  if (block.error != cudaSuccess) block.threads.clear();  // Their fibers stopped in the middle of the kernel.
  return block.error;
}

int Lane() { return block.running % 32; }

int SyncBlock(bool vote) {
  block.votes += vote ? 1 : 0;
  Yield();
  return block.last_votes;
}

void Converge(unsigned mask, WarpStep step, void* operands) {
  if ((mask >> Lane() & 1) == 0) Trap(cudaErrorLaunchFailure, "a lane is not in its own mask");
  Warp& warp = block.warps[block.running / 32];
  Self().mask = mask;
  Self().step = step;
  warp.operands[Lane()] = operands;
  warp.converging |= 1U << Lane();
  TryStep(block.running);
  Yield();
}

unsigned Ballot(unsigned mask, bool vote) {
  unsigned result = vote ? 1 : 0;
  const WarpStep count = [](void* const lanes[32]) {
    unsigned all = 0;
    for (int n = 0; n < 32; ++n) all |= lanes[n] != nullptr ? *static_cast<unsigned*>(lanes[n]) << n : 0;
    for (int n = 0; n < 32; ++n) {
      if (lanes[n] != nullptr) *static_cast<unsigned*>(lanes[n]) = all;
    }
  };
  Converge(mask, count, &result);
  return result;
}

uint64_t Shuffle(unsigned mask, uint64_t bits, int source_lane) {
  struct Operands {
    uint64_t given, taken;
    int source;
  } own = {bits, 0, source_lane};
  const WarpStep exchange = [](void* const lanes[32]) {
    for (int n = 0; n < 32; ++n) {
      auto* lane = static_cast<Operands*>(lanes[n]);
      if (lane == nullptr) continue;
      const auto* source = static_cast<const Operands*>(lanes[lane->source]);
      lane->taken = source != nullptr ? source->given : ~uint64_t{0};  // Undefined on a GPU.
    }
  };
  Converge(mask, exchange, &own);
  return own.taken;
}

void Trap(cudaError_t error, const char* cause) {
  Report(error, cause);
  Self().fiber->SwitchTo(block.host);
  __builtin_unreachable();
}

void CheckSharedChunk(const void* address) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(block.shared);
  if (offset >= block.shared_bytes / 16 * 16) Trap(cudaErrorIllegalAddress, "an address is outside shared memory");
  if (offset % 16 != 0) Trap(cudaErrorMisalignedAddress, "an address in shared memory is not a multiple of 16");
}

void CopyAsync(void* shared, const void* global, int bytes) {
  CheckSharedChunk(shared);
  if (reinterpret_cast<uintptr_t>(global) % 16 != 0) {
    Trap(cudaErrorMisalignedAddress, "the source of cp.async is not a multiple of 16");
  }
  if (bytes < 0 || bytes > 16) Trap(cudaErrorLaunchFailure, "cp.async reads 0 to 16 bytes");
  Copy& copy = Self().copies.emplace_back(Copy{shared, {}, Self().groups});
  std::copy_n(static_cast<const char*>(global), bytes, copy.bytes.begin());
  std::memset(shared, 0xFF, 16);
}

void CommitCopies() { ++Self().groups; }

void WaitForCopies(int groups_left) {
  std::vector<Copy>& copies = Self().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < Self().groups - groups_left; ++copy) {
    std::memcpy(copy->to, copy->bytes.data(), 16);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace attnfuzz::emulator
