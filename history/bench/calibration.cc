#include "history/bench/calibration.h"

#include <benchmark/benchmark.h>

#include <array>

#include "harness/interrupt.h"

namespace attnfuzz {
namespace {

constexpr int kPasses = 256;

// Independent multiply-adds on 32 KiB, as in a kernel's inner loop. The vector type fixes the width, which keeps the
// load the same under any compiler.
using Lanes = float __attribute__((vector_size(16)));
using Block = std::array<Lanes, 2048>;

void Pass(Block& block) {
  for (Lanes& lanes : block) lanes = lanes * 0.5F + 1.0F;
  benchmark::DoNotOptimize(block);
}

}  // namespace

double TimeCalibrationLoad() {
  Block block{};
  Pass(block);  // Fills the cache.
  const double start = Now();
  for (int pass = 0; pass < kPasses; ++pass) Pass(block);
  return 1e9 * (Now() - start);
}

}  // namespace attnfuzz
