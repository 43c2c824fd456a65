// The fortified longjmp rejects a jump to another stack.
#undef _FORTIFY_SOURCE

#include "tests/cuda_emulator/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

// Defined only under AddressSanitizer, which must be told of each change of stack.
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* stack, size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** old_stack, size_t* old_bytes);
}

namespace attnfuzz::emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10, kGuardBytes = 64 << 10;

Fiber *leaving, *entering;
size_t stacks_made;

}  // namespace

Fiber::~Fiber() {
  if (mapping_ != nullptr) munmap(mapping_, kGuardBytes + kStackBytes);
}

void Fiber::SwitchTo(Fiber& next) {
  if (&next == this) return;
  leaving = this;
  entering = &next;
  void* fake_stack = nullptr;
  const bool fresh = next.entry_ != nullptr && next.mapping_ == nullptr;
  if (fresh) next.Allocate();
  if (__sanitizer_start_switch_fiber != nullptr)
    __sanitizer_start_switch_fiber(&fake_stack, next.stack_, next.stack_bytes_);
  if (_setjmp(registers_) == 0) {
    if (fresh) next.Start();
    _longjmp(next.registers_, 1);
  }
  Arrive(fake_stack);
}

void Fiber::Allocate() {
  mapping_ = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping_ == MAP_FAILED || mprotect(mapping_, kGuardBytes, PROT_NONE) != 0) {
    std::perror("CUDA emulator: cannot map a stack");
    std::abort();
  }
  stack_ = static_cast<char*>(mapping_) + kGuardBytes;
  // Stacks whose tops are a whole number of pages apart would all compete for the same cache lines.
  stack_bytes_ = kStackBytes - stacks_made++ % 64 * 576;
}

void Fiber::Start() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = const_cast<void*>(stack_), .ss_size = stack_bytes_};
  makecontext(&context, Begin, 0);
  setcontext(&context);
  std::abort();
}

void Fiber::Begin() {
  Arrive(nullptr);
  entering->entry_();
}

void Fiber::Arrive(void* fake_stack) {
  if (__sanitizer_finish_switch_fiber == nullptr) return;
  __sanitizer_finish_switch_fiber(fake_stack, &leaving->stack_, &leaving->stack_bytes_);
}

}  // namespace attnfuzz::emulator
