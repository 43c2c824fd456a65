#include <algorithm>
#include <charconv>
#include <iterator>
#include <new>
#include <string_view>

#include "kernels/common/elements.h"
#include "kernels/common/read.h"
#include "kernels/cpu/kernels.h"

namespace attnfuzz::kernel {
namespace {

constexpr int64_t kMaxSplits = 128;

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

int32_t RunFlash(const attnfuzz_call* call) {
  return Serve(call, [](const Problem& p) { AttendFlash(p, 1); });
}

// A num_splits of 0, the default, chooses by the number of keys.
int32_t RunSplit(const attnfuzz_call* call) {
  const char* param = attnfuzz_find_param(call, "num_splits");
  const std::string_view text = param != nullptr ? param : "0";
  int64_t splits = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, splits).ptr != end || splits < 0 || splits > kMaxSplits) {
    return attnfuzz_decline(call, ATTNFUZZ_REFUSED, "num_splits must be a whole number from 0 to 128");
  }
  if (splits == 0) splits = std::clamp<int64_t>(call->options->max_kv_len / 256, 2, 16);
  return Serve(call, [splits](const Problem& p) { AttendFlash(p, splits); });
}

constexpr attnfuzz_kernel Kernel(const char* name, int32_t (*run)(const attnfuzz_call*)) {
  return {.size = sizeof(attnfuzz_kernel), .writes_lse = 1, .name = name, .run = run, .domain = kEveryCase};
}

constexpr attnfuzz_kernel kKernels[] = {Kernel("flash", RunFlash), Kernel("math", RunMath), Kernel("split", RunSplit)};
constexpr attnfuzz_plugin kPlugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, std::size(kKernels), kKernels};

}  // namespace
}  // namespace attnfuzz::kernel

const attnfuzz_plugin* attnfuzz_get_plugin() { return &attnfuzz::kernel::kPlugin; }
