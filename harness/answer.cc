#include "harness/answer.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <optional>
#include <stdexcept>

#include "base/machine.h"
#include "harness/interrupt.h"
#include "oracles/cuda/oracle.h"
#include "oracles/sample.h"

namespace attnfuzz {
namespace {

struct Gpu {
  std::optional<CudaOracle> oracle;  // Loaded for the first large call.
  std::string failure;
};

Gpu* GpuOf(const std::string& device, int& ordinal) {
  static auto& gpus = *new std::map<int, Gpu>;  // Never destroyed, since the CUDA runtime shuts itself down first.
  if (device != "cuda" && !device.starts_with("cuda:")) return nullptr;
  ordinal = device == "cuda" ? 0 : std::atoi(device.c_str() + device.find(':') + 1);
  return &gpus[ordinal];
}

int& OracleThreads() {
  static int threads = UsableCores();
  return threads;
}

void ThrowIfInterrupted() {
  if (WasInterrupted()) throw Interrupted();
}

}  // namespace

void ShareCores(int jobs) { OracleThreads() = std::max(1, UsableCores() / std::max(jobs, 1)); }

OracleOptions OracleOptionsOf(const Criteria& criteria) {
  return {criteria.settings.exact, criteria.settings.all_rows, std::max(OracleThreads() - criteria.busy_cores, 1),
          ThrowIfInterrupted, criteria.rules.empty_rows != EmptyRows::kZero};
}

Expected ExpectFor(const Criteria& criteria, const Attention& attention, std::optional<int64_t> suspect) {
  const OutputAllowances& allow = criteria.rules.allow;
  OracleOptions options = OracleOptionsOf(criteria);
  options.suspect = suspect;
  int ordinal = 0;
  Gpu* gpu =
      !options.exact && DenseWork(attention) > kCudaAbove && CudaOracleTakes(attention) && allow[kOut] == allow[kLse]
          ? GpuOf(std::string(criteria.device), ordinal)
          : nullptr;
  if (gpu != nullptr && gpu->failure.empty()) {
    try {
      if (!gpu->oracle) gpu->oracle.emplace(ResourceFolder() / "cuda_oracle.so", ordinal);
      return gpu->oracle->Expect(attention, allow[kOut], options.all_rows);
    } catch (const std::runtime_error& error) {
      gpu->failure = error.what();
      gpu->oracle.reset();
    }
  }
  return Expect(attention, allow, options);
}

std::string CudaOracleFailure(const Kernel& kernel) {
  int ordinal = 0;
  const Gpu* gpu = GpuOf(kernel.descriptor().device, ordinal);
  return gpu != nullptr ? gpu->failure : "";
}

}  // namespace attnfuzz
