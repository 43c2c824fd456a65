#include <iterator>
#include <new>
#include <optional>
#include <string>

#include "kernels/common/elements.h"
#include "kernels/common/read.h"
#include "kernels/common/splits.h"
#include "kernels/cpu/kernels.h"

namespace attnfuzz::kernel {
namespace {

template <typename Attend>
int32_t Serve(const attnfuzz_call* call, Attend attend) {
  Problem p;
  if (const char* reason = Read(*call, p)) return attnfuzz_decline(call, ATTNFUZZ_REFUSED, reason);
  try {
    AppendToCache(p);
    attend(p);
  } catch (const std::bad_alloc&) {
    return attnfuzz_decline(call, ATTNFUZZ_ERROR, "out of memory");
  }
  return ATTNFUZZ_OK;
}

int32_t RunMath(const attnfuzz_call* call) { return Serve(call, AttendMath); }

template <Tiling kTiling>
int32_t RunFlash(const attnfuzz_call* call) {
  return Serve(call, [](const Problem& p) { AttendFlash(p, kTiling, 1); });
}

int32_t RunSplit(const attnfuzz_call* call) {
  const std::optional<int64_t> splits = ReadSplits(call);
  if (!splits) return attnfuzz_decline(call, ATTNFUZZ_REFUSED, kBadSplits);
  return Serve(call, [&](const Problem& p) { AttendFlash(p, Tiling::kFastest, *splits); });
}

template <Tiling kTiling>
int32_t RunBackward(const attnfuzz_call* call) {
  const char* reason = nullptr;
  const int32_t status = Serve(call, [&](const Problem& p) {
    Gradients g;
    reason = ReadGradients(*call, p, g);
    if (reason == nullptr) DifferentiateFlash(p, kTiling, g);
  });
  return reason != nullptr ? attnfuzz_decline(call, ATTNFUZZ_REFUSED, reason) : status;
}

using EntryPoint = int32_t (*)(const attnfuzz_call*);

attnfuzz_kernel Kernel(const char* name, EntryPoint run, EntryPoint backward = nullptr,
                       const char* invariant = nullptr) {
  static const std::string kDomain = std::string(kEveryCase) + kServingOptions + kEveryEncoding;
  return {.size = sizeof(attnfuzz_kernel),
          .writes_lse = 1,
          .name = name,
          .run = run,
          .domain = kDomain.c_str(),
          .backward = backward,
          .writes_dsinks = 1,
          .invariant = invariant};
}

const attnfuzz_kernel kKernels[] = {
    Kernel("flash", RunFlash<Tiling::kFastest>, RunBackward<Tiling::kFastest>),
    Kernel("invariant", RunFlash<Tiling::kInvariant>, RunBackward<Tiling::kInvariant>, "all"), Kernel("math", RunMath),
    Kernel("split", RunSplit)};
constexpr attnfuzz_plugin kPlugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, std::size(kKernels), kKernels};

}  // namespace
}  // namespace attnfuzz::kernel

const attnfuzz_plugin* attnfuzz_get_plugin() { return &attnfuzz::kernel::kPlugin; }
