// The time of one call through the C ABI. scripts/bench-flash sets it beside PyTorch's.
#include <benchmark/benchmark.h>

#include <vector>

#include "cases/values/expand.h"
#include "kernels/wire.h"

namespace attnfuzz {
namespace {

void Flash(benchmark::State& state, DType dtype, bool backward) {
  Case c{dtype, state.range(0), state.range(1), state.range(1), state.range(2), state.range(3), state.range(4)};
  c.backward = backward;
  const Call call = Expand(c);
  Frame frame(call);
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> arena(frame.bytes() / sizeof(Line) + 1);
  frame.Write(arena.front().bytes);
  const std::string message = EncodeRequest(frame);
  DecodedRequest request(message);
  const attnfuzz_call bound = request.Bind(arena.front().bytes);

  const attnfuzz_kernel* kernel = attnfuzz_get_plugin()->kernels;
  while (std::string_view(kernel->name) != "flash") ++kernel;
  kernel->run(&bound);
  for (auto _ : state) {
    if ((backward ? kernel->backward : kernel->run)(&bound) != ATTNFUZZ_OK) return state.SkipWithError(bound.message);
  }
}

// Batch, heads, queries, keys and head size.
const std::vector<std::vector<int64_t>> kShapes = {
    {2, 8, 512, 512, 64}, {1, 2, 2048, 2048, 128}, {1, 32, 1, 2048, 128}, {1, 2, 32, 32, 32}, {1, 1, 4, 4, 8}};

}  // namespace
}  // namespace attnfuzz

int main(int argc, char** argv) {
  using attnfuzz::DType;
  for (const bool backward : {false, true}) {
    for (const DType dtype : {DType::kF32, DType::kF16}) {
      const std::string name = (backward ? "backward/" : "forward/") + std::string(Name(dtype));
      for (const auto& shape : attnfuzz::kShapes)
        benchmark::RegisterBenchmark(name.c_str(), attnfuzz::Flash, dtype, backward)
            ->Args(shape)
            ->Unit(benchmark::kMicrosecond);
    }
  }
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::RunSpecifiedBenchmarks();
}
