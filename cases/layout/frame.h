// A call laid out in memory as a kernel gets it: the named tensors of the C ABI, with their strides, between guards.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cases/call.h"

namespace attnfuzz {

// Each 16 bits of an output before the call. It is a NaN in every float type, and not one that arithmetic makes.
inline constexpr uint16_t kPoison = 0xFFA5;
// As kPoison, for memory that a Python kernel allocates, which glibc can fill with one byte only. It is a NaN in f16,
// and -1.7e38 in bf16 and f32. No output gets that large, but a gradient of which nothing is asked may.
inline constexpr uint16_t kFreshPoison = 0xFEFE;

// A run of bytes that holds part of a tensor, with its gaps and guards. Memory outside every extent is never touched.
struct Extent {
  int64_t begin, size;
};

struct Slot {
  using Writer = std::function<void(const Tensor&)>;

  std::string name;
  Tensor tensor;                // Its data is null until Frame::Write.
  int64_t offset = 0;           // Bytes from the start of the arena to the first element.
  std::vector<Extent> extents;  // None if it lies in those of an earlier slot.
  bool has_gaps = false;
  bool is_slice = false;  // Of a buffer in which other tensors may lie beside it.

  Writer write;                 // The elements as they must be after the call. Empty for an output.
  Writer undo;                  // A cache: takes back the append that the kernel is to make.
  bool has_own_append = false;  // The kernel chooses the bits of that, so `hash` is of the cache without it.
  uint64_t hash = 0;
};

struct Damage {
  std::string text;
  bool is_unwritten = false;  // Part of an output. Otherwise something has changed that must not.
};

class Frame {
 public:
  // Only plans where things lie. The call must outlive the frame.
  explicit Frame(const Call& call);

  // The size of the arena, of which far strides leave most untouched.
  int64_t bytes() const { return bytes_; }
  const Call& call() const { return call_; }
  const std::vector<Slot>& slots() const { return slots_; }

  // Null if the call's form has no such tensor.
  const Slot* Find(std::string_view name) const;

  // Writes the inputs and the guards, and poisons the outputs. `arena` is aligned to 64 bytes.
  void Write(std::byte* arena);

  // A copy of what the kernel wrote, with any codes that it appended.
  Outputs Read(OutputSet written) const;

  // What is wrong with memory after the call: a changed input or guard, a wrong cache, or an unwritten output.
  // Pass no output if the kernel declined the call: then only inputs and guards count. Overwrites the arena.
  std::optional<Damage> FindDamage(const Outputs* outputs);

  // For the forms: adds a tensor whose axes lie in memory in `order`, outermost first. `shape` has size 1 on the axes
  // that `expanded` then repeats by stride 0.
  struct SlotLayout {
    std::string name;
    DType dtype;
    std::vector<int64_t> shape;
    std::vector<int> order;  // Empty: row-major.
    Placement placement;
    std::vector<int64_t> expanded;
    std::vector<int64_t>
        used;  // If not empty, only these indices of axis 0 hold anything, and the rest take no memory.
  };
  Slot& Add(const SlotLayout& layout, Slot::Writer write = {});

 private:
  uint64_t Hash(const Slot& slot) const;
  std::string FirstChange(const Slot& slot);
  void WriteSlot(const Slot& slot);

  const Call& call_;
  std::vector<Slot> slots_;
  int64_t bytes_ = 0;
  std::byte* arena_ = nullptr;
};

}  // namespace attnfuzz
