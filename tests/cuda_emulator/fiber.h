// A stack of its own for each emulated thread. A switch makes no system call.
#pragma once

#include <csetjmp>
#include <cstddef>

namespace attnfuzz::emulator {

class Fiber {
 public:
  // Stands for the caller's own stack.
  Fiber() = default;
  // The first switch to it calls `entry`, which must never return.
  explicit Fiber(void (*entry)()) : entry_(entry) {}
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // Leaves this fiber, which must be the running one, until another switches back to it.
  void SwitchTo(Fiber& next);

 private:
  static void Begin();
  static void Arrive(void* fake_stack);
  void Allocate();
  [[noreturn]] void Start();

  void (*entry_)() = nullptr;
  void* mapping_ = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  std::jmp_buf registers_;
};

}  // namespace attnfuzz::emulator
