// The f64 oracle on a GPU. It gives the same answer and budget as the SIMD one, in the caller's own CUDA context.
#pragma once

#include <memory>

#include "base/paths.h"
#include "oracles/oracle.h"

namespace attnfuzz {

namespace device {
class Oracle;
}

// Below this many multiply-adds, counted as for kSampleAbove, the copies and launches take longer than the CPU does.
inline constexpr double kCudaAbove = 0x1p25;
inline constexpr double kCudaSampleAbove = 0x1p40;

// It leaves ALiBi, sinks, key lists, codes, a capped bias and gradients to the CPU, and what FastOraclesTake declines.
bool CudaOracleTakes(const Attention& attention);

class CudaOracle {
 public:
  // Of the scores and partial sums that the device keeps at one time. One block of rows may pass it.
  static constexpr int64_t kSlabBytes = int64_t{512} << 20;

  // This and Expect throw std::runtime_error with the reason, if the module, the driver or the device fails.
  CudaOracle(const fs::path& module, int ordinal, int64_t slab_bytes = kSlabBytes);
  ~CudaOracle();

  // As the function Expect, but it samples only above kCudaSampleAbove.
  Expected Expect(const Attention& attention, Allowances allow, bool all_rows = false);

 private:
  std::unique_ptr<device::Oracle> device_;
  int64_t slab_bytes_;
};

}  // namespace attnfuzz
