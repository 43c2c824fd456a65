// The libFuzzer targets' definition of harness/kernel.h, which calls the kernel in this process. They link it in place
// of harness/kernel.cc, so that Trial runs and judges their cases exactly as it does behind a worker.
#include <fmt/format.h>
#include <sanitizer/asan_interface.h>

#include <cfenv>
#include <span>

#include "base/errors.h"
#include "harness/kernel.h"
#include "kernels/plugin.h"
#include "kernels/wire.h"

namespace attnfuzz {
namespace {

attnfuzz_kernel loaded;  // A process has one kernel.

std::string Or(const char* text, const char* fallback) { return text != nullptr ? text : fallback; }

// The cpu family is compiled into this program, with the sanitizers.
attnfuzz_kernel Load(const std::string& name, const Target& target) {
  if (target.python) throw InputError("{} is not native; run `attnfuzz fuzz -k` on it instead", name);
  const attnfuzz_plugin& own = *attnfuzz_get_plugin();
  for (const attnfuzz_kernel& kernel : std::span(own.kernels, own.kernel_count)) {
    if (name == fmt::format("cpu.{}", kernel.name)) return kernel;
  }
  return LoadKernel(target.target, target.name);
}

// While it lives, ASan reports any access to the guards before and after each tensor. Frame::FindDamage sees only
// writes.
class PoisonedGuards {
 public:
  PoisonedGuards(const Frame& frame, std::byte* arena) {
    for (const Slot& slot : frame.slots()) {
      if (slot.is_slice || slot.extents.empty()) continue;
      const Tensor& t = slot.tensor;
      const std::byte* end =
          t.Count() == 0 ? t.data
                         : t.At(t.shape[0] - 1, t.shape[1] - 1, t.shape[2] - 1, t.shape[3] - 1) + SizeOf(t.dtype);
      Poison(arena + slot.extents.front().begin, t.data);
      Poison(end, arena + slot.extents.back().begin + slot.extents.back().size);
    }
  }
  PoisonedGuards(const PoisonedGuards&) = delete;
  ~PoisonedGuards() {
    for (const auto guard : guards_) __asan_unpoison_memory_region(guard.data(), guard.size());
  }

 private:
  // The first extent of a pool of far pages begins after the pool does.
  void Poison(const std::byte* begin, const std::byte* end) {
    if (begin >= end) return;
    guards_.emplace_back(begin, end);
    __asan_poison_memory_region(begin, end - begin);
  }

  std::vector<std::span<const std::byte>> guards_;
};

int32_t RunGuarded(const attnfuzz_call& call, const Frame& frame, std::byte* arena) {
  const PoisonedGuards guards(frame, arena);
  std::fenv_t environment;  // A kernel that changes the rounding mode must not affect the oracle.
  std::fegetenv(&environment);
  const int32_t status = RunKernel(loaded, call);
  std::fesetenv(&environment);
  return status;
}

}  // namespace

Kernel::Kernel(Settings settings) : settings_(std::move(settings)), target_(FindTarget(settings_)) {
  loaded = Load(name(), target_);
  descriptor_.domain = Domain::ParseDeclared(DomainOf(loaded));
  descriptor_.tests_backward = loaded.backward != nullptr;
  descriptor_.rules = {ParseAllowances(Or(loaded.allow, "")), ParseEmptyRows(Or(loaded.empty_rows, "zero")),
                       ParseEmptyRows(Or(loaded.padded_rows, "any"))};
  descriptor_.invariants = ParseInvariants(Or(loaded.invariant, ""));
  descriptor_.outputs = OutputsOf(loaded);
  descriptor_.device = Or(loaded.device, "cpu");
  if (descriptor_.device != "cpu")
    throw InputError("{} does not run on the CPU; run `attnfuzz fuzz -k` on it instead", name());
  rules_ = descriptor_.rules;
  rules_.allow |= settings_.allow;
}

// libFuzzer itself catches a crash or a hang.
Response Kernel::Invoke(const Call& call, double /*work*/, const CallOptions& /*options*/) {
  Frame frame(call);
  std::byte* arena = arena_.Reserve(frame.bytes());
  frame.Write(arena);
  const std::string message = EncodeRequest(frame);
  DecodedRequest request(message);
  const attnfuzz_call bound = request.Bind(arena);

  Response response;
  const int32_t status = RunGuarded(bound, frame, arena);
  if (status == ATTNFUZZ_OK) {
    response.outputs = frame.Read(descriptor_.outputs);
  } else {
    response.kind = status == ATTNFUZZ_REFUSED ? Response::kRefused : Response::kError;
    response.message = request.message().empty() ? fmt::format("status {}", status) : std::string(request.message());
  }
  response.damage = frame.FindDamage(status == ATTNFUZZ_OK ? &response.outputs : nullptr);
  return response;
}

std::shared_ptr<QueuedCall> Kernel::Queue(const Call& /*call*/, double /*work*/) { return nullptr; }

Response Kernel::Invoke(QueuedCall& queued, double work, const CallOptions& options) {
  return Invoke(queued.call, work, options);
}

void Kernel::SetAside() { ++unjudged_; }

Response Kernel::InvokeFresh(const Call& /*call*/, double /*work*/, const CallOptions& /*options*/) {
  return {Response::kRefused, "a libFuzzer target has only one process"};
}

}  // namespace attnfuzz
