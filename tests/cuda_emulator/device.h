// What a thread of an emulated kernel can see and do, beneath CUDA's names for it.
#pragma once

#include <cstddef>
#include <cstdint>

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoDevice = 100,
  cudaErrorInvalidDevice = 101,
  cudaErrorIllegalAddress = 700,
  cudaErrorMisalignedAddress = 716,
  cudaErrorLaunchFailure = 719
};

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  constexpr dim3(unsigned across = 1, unsigned down = 1, unsigned deep = 1) : x(across), y(down), z(deep) {}
  unsigned x, y, z;
};

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace attnfuzz::emulator {

int Lane();

// Waits for every thread of the block that has not returned, and counts their votes.
int SyncBlock(bool vote);

// Waits for the lanes in `mask`. The last to come calls `step` with each lane's `operands`, or null for a lane that is
// outside the mask or has returned.
using WarpStep = void (*)(void* const operands[32]);
void Converge(unsigned mask, WarpStep step, void* operands);

unsigned Ballot(unsigned mask, bool vote);
uint64_t Shuffle(unsigned mask, uint64_t bits, int source_lane);

// Ends the launch with this error.
[[noreturn]] void Trap(cudaError_t error, const char* cause);

// Traps unless these 16 bytes are aligned, and lie in the dynamic shared memory that the launch asked for.
void CheckSharedChunk(const void* address);

// cp.async of 16 bytes, zeros after the first `bytes`. From the start of a copy until a wait covers its group, the
// target holds NaN: a GPU may write it at any time in between.
void CopyAsync(void* shared, const void* global, int bytes);
void CommitCopies();
void WaitForCopies(int groups_left);

// ldmatrix.m8n8.x4.b16, and mma.m16n8k16.row.col with f32 sums.
void LoadMatrices(uint32_t (&matrices)[4], const void* row, bool transpose);
void MultiplyAdd(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool bf16);

}  // namespace attnfuzz::emulator
