// The oracle with its budget, the judge, and the f64 multiply-add peak of one core. scripts/bench-oracle reads this.
#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "base/machine.h"
#include "cases/recipe/case_text.h"
#include "cases/values/expand.h"
#include "oracles/verdict.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "oracles/oracle_benchmark.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::HWY_NAMESPACE {

void Peak(benchmark::State& state) {
  namespace hn = hwy::HWY_NAMESPACE;
  constexpr int kChains = 12, kSteps = 4096;  // Enough chains to hide the latency on two units.
  const hn::ScalableTag<double> d;
  double seed = 0.5;
  for (auto _ : state) {
    benchmark::DoNotOptimize(seed);
    const auto factor = hn::Set(d, seed);
    hn::Vec<decltype(d)> sums[kChains];
    for (int i = 0; i < kChains; ++i) sums[i] = hn::Set(d, seed + i);
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
      for (auto& sum : sums) sum = hn::MulAdd(sum, factor, factor);
    }
    for (int i = 1; i < kChains; ++i) sums[0] = hn::Add(sums[0], sums[i]);
    double total = hn::GetLane(hn::SumOfLanes(d, sums[0]));
    benchmark::DoNotOptimize(total);
  }
  state.counters["flops"] = {2.0 * kChains * kSteps * static_cast<double>(hn::Lanes(d)),
                             benchmark::Counter::kIsIterationInvariantRate};
  state.SetLabel(hwy::TargetName(HWY_TARGET));
}

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnfuzz {

HWY_EXPORT(Peak);

namespace {

Case Dense(int64_t batch, int64_t heads, int64_t q_len, int64_t kv_len, int64_t head_dim) {
  return {DType::kF16, batch, heads, heads, q_len, kv_len, head_dim};
}

void TimeExpect(benchmark::State& state, const Case& c) {
  const Attention attention = Expand(c).attention;
  for (auto _ : state) benchmark::DoNotOptimize(Expect(attention, 0));
}

// Only its wall time means anything.
void TimeOnAllCores(benchmark::State& state, const Case& c) {
  const int cores = UsableCores();
  const Attention attention = Expand(c).attention;
  for (auto _ : state) benchmark::DoNotOptimize(Expect(attention, 0, {.threads = cores}));
  state.counters["cores"] = cores;
}

void TimeJudge(benchmark::State& state, const Case& c) {
  const Attention attention = Expand(c).attention;
  const Expected expected = Expect(attention, 0);
  const Tensor exact = Tensor::Zeros(DType::kF64, {c.batch, c.q_heads, c.q_len, c.VDim()});
  std::memcpy(exact.data, expected[kOut].exact.data(), expected[kOut].exact.size() * sizeof(double));
  const Outputs output{{exact.As(c.dtype)}};
  for (auto _ : state) benchmark::DoNotOptimize(Judge(attention, expected, output, EmptyRows::kZero));
}

void TimeAudit(benchmark::State& state, const Case& c) {
  const Attention attention = Expand(c).attention;
  const Expected expected = Expect(attention, 0);
  for (auto _ : state) Audit(attention, expected, 0);
  state.counters["work"] = {AuditWork(attention, expected.rows[0]), benchmark::Counter::kIsIterationInvariantRate};
}

void Register(const char* kind, void (*time)(benchmark::State&, const Case&), Case c) {
  Normalize(c);
  const std::string name = fmt::format("{}/{},{},{},{},{}", kind, c.batch, c.q_heads, c.q_len, c.kv_len, c.head_dim);
  benchmark::RegisterBenchmark(name.c_str(), time, c)->Unit(benchmark::kMicrosecond);
}

void RegisterVariants(const Case& dense) {
  for (const auto& [kind, fields] : {std::pair{"causal", R"({"causal":"top_left"})"},
                                     {"window", R"({"causal":"top_left","window_left":63})"},
                                     {"blocks", R"({"form":"sparse","block_q":64,"block_k":64,"sparsity":0.75})"},
                                     {"mask", R"({"mask":"bool","mask_pattern":"random"})"},
                                     {"bias", R"({"mask":"additive","mask_pattern":"bias"})"},
                                     {"softcap", R"({"softcap":30})"},
                                     {"alibi", R"({"alibi":"usual"})"},
                                     {"sinks", R"({"sinks":"near"})"},
                                     {"chunk", R"({"chunk":128})"},
                                     {"indices", R"({"indices":"full","top_k":128})"},
                                     {"v_in_k", R"({"v_in_k":"yes"})"},
                                     {"all_options", R"({"softcap":30,"alibi":"usual","sinks":"near","chunk":256,
                                                         "indices":"full","top_k":128,"v_in_k":"yes"})"},
                                     {"needle", R"({"scores":"needle_last","score_gain":4})"},
                                     {"tiny_values", R"({"dtype":"f32","score_gain":6,"value_gain":-40})"}}) {
    json object = CaseJson(dense);
    object.update(json::parse(fields));
    Register(kind, TimeExpect, ParseCase(object.dump()));
  }
}

}  // namespace
}  // namespace attnfuzz

int main(int argc, char** argv) {
  using namespace attnfuzz;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::RegisterBenchmark("peak", [](benchmark::State& state) { HWY_DYNAMIC_DISPATCH(Peak)(state); });
  for (const Case& c :
       {Dense(1, 2, 32, 32, 32), Dense(1, 32, 1, 2048, 128), Dense(2, 8, 512, 512, 64), Dense(1, 2, 2048, 2048, 128)}) {
    Register("dense", TimeExpect, c);
    Register("dense_cores", TimeOnAllCores, c);
    Case training = c;
    training.backward = true;
    Register("backward", TimeExpect, training);
    Register("backward_cores", TimeOnAllCores, training);
  }
  for (const Case& c : {Dense(1, 1, 1, 1, 1), Dense(1, 2, 7, 11, 8), Dense(512, 8, 2, 3, 4)}) {
    Register("small", TimeExpect, c);
    Register("judge", TimeJudge, c);
  }
  Register("long", TimeExpect, Dense(1, 1, 1, 1 << 20, 64));
  Register("sampled", TimeExpect, Dense(1, 2, 32768, 32768, 128));
  Register("sampled", TimeExpect, Dense(1, 1, 4096, 1 << 20, 64));
  RegisterVariants(Dense(2, 8, 512, 512, 64));
  Register("judge", TimeJudge, Dense(2, 8, 512, 512, 64));
  Register("audit", TimeAudit, Dense(1, 1, 1, 512, 64));
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
#endif
