// How long a large case takes from its tensors on the host to its verdict, with every row judged.
#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <cstring>
#include <stdexcept>

#include "cases/recipe/case_text.h"
#include "cases/values/expand.h"
#include "oracles/cuda/oracle.h"
#include "oracles/cuda/testing.h"
#include "oracles/verdict.h"

namespace attnfuzz {
namespace {

void TimeVerdict(benchmark::State& state, CudaOracle* oracle, int64_t length) {
  const Case c = ParseCase(
      fmt::format(R"({{"dtype": "f16", "q_heads": 8, "q_len": {0}, "kv_len": {0}, "head_dim": 128}})", length));
  const Attention attention = Expand(c).attention;
  const Expected first = oracle->Expect(attention, 0);
  const Tensor exact = Tensor::Zeros(DType::kF64, attention.q.Shape());
  if (first.sampled) throw std::runtime_error("the oracle left rows out");
  std::memcpy(exact.data, first[kOut].exact.data(), first[kOut].exact.size() * sizeof(double));
  Audit(attention, first, first.rows.size() - 1);
  const Outputs output{{exact.As(c.dtype)}};
  for (auto _ : state) {
    const Judgement judgement = Judge(attention, oracle->Expect(attention, 0), output, EmptyRows::kZero);
    if (judgement.verdict != Verdict::kPass) throw std::runtime_error("the rounded answer did not pass");
  }
  state.counters["rows"] = static_cast<double>(first.rows.size());
}

}  // namespace
}  // namespace attnfuzz

int main(int argc, char** argv) try {
  using namespace attnfuzz;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  CudaOracle oracle(BuiltFile(kCudaOracleModule), 0);
  for (const int64_t length : {128, 1024, 16384}) {
    benchmark::RegisterBenchmark(fmt::format("verdict/1,8,{0},{0},128", length).c_str(), TimeVerdict, &oracle, length)
        ->UseRealTime()
        ->Unit(benchmark::kMillisecond);
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
} catch (const std::runtime_error& error) {
  fmt::print(stderr, "The CUDA oracle failed: {}\n", error.what());
  return 2;
}
