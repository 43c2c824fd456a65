// The zoo is one tiled kernel with switches. A variant sets them: how it rounds, and which mistakes it makes.
// zoo.json describes each variant and holds a case that shows its fault.
#pragma once

#include <bitset>
#include <cstdint>
#include <initializer_list>

#include "kernels/common/problem.h"

namespace attnfuzz::kernel::zoo {

enum class Fault {
#define FAULT(fault, ...) fault,
#include "kernels/zoo/faults-inl.h"
  kCount,
};

// Roundings that are not mistakes. The first seven and kFastTanh to kInt8Q are the allowances.
enum Rounding : uint32_t {
  kPrescale = 1 << 0,
  kLowScores = 1 << 1,
  kTf32 = 1 << 2,
  kRoundedSplits = 1 << 3,
  kRoundedSum = 1 << 4,
  kLowLse = 1 << 5,
  kLowSums = 1 << 6,
  kRoundedWeights = 1 << 7,
  kCoarseExp = 1 << 8,         // 14 bits, where the inputs are 16-bit.
  kTruncating = 1 << 9,        // Both products round toward zero, as on tensor cores.
  kBackwards = 1 << 10,        // The last key tile comes first.
  kAlibiByPosition = 1 << 11,  // A causal row adds slope x j, which differs from the distance by a constant.
  kSinkLast = 1 << 12,         // It scales the normalized output, and is no part of the running sum.
  kTanhByExp = 1 << 13,
  kScalesArePowers = 1 << 14,  // An append rounds the scales of its tokens up to powers of two.
  kFastTanh = 1 << 15,
  kDequant = 1 << 16,
  kFp8Weights = 1 << 17,
  kInt8Q = 1 << 18,

  kHasBackward = 1 << 19,  // The rest are of that pass. By default it takes delta from the output.
  kDeltaFromWeights = 1 << 20,
  kDsBeforeScale = 1 << 21,
  kRoundedHeads = 1 << 22,  // dK and dV of each query head, before a group is summed.
  kLowGradientSums = 1 << 23,
};

inline constexpr int64_t kQueryTile = 16, kKeyTile = 64, kMaxSplits = 4;
inline constexpr int64_t kChunk = 1024;  // The faults of long rows start here.

struct Variant {
  Variant(const char* kernel_name, std::initializer_list<Fault> mistakes, uint32_t roundings = 0,
          int64_t split_count = 1, int64_t keys_in_tile = kKeyTile)
      : name(kernel_name), rounding(roundings), splits(split_count), key_tile(keys_in_tile) {
    for (const Fault fault : mistakes) faults.set(static_cast<size_t>(fault));
  }

  const char* name;
  std::bitset<static_cast<size_t>(Fault::kCount)> faults;
  uint32_t rounding;
  int64_t splits;    // Up to kMaxSplits.
  int64_t key_tile;  // Divides kKeyTile.
};

// One call of one variant.
struct Job : Problem {
  const Variant* variant;
  int64_t k_bytes, v_bytes;  // How far each tensor really reaches, whatever a fault did to its view.

  bool Has(Fault fault) const { return variant->faults[static_cast<size_t>(fault)]; }
  bool Rounds(Rounding rounding) const { return (variant->rounding & rounding) != 0; }
  bool IsCausal() const { return options.causal != ATTNFUZZ_NOT_CAUSAL; }
};

// The `run` of every variant, which it finds in `call->user`.
int32_t Launch(const attnfuzz_call* call);
int32_t LaunchBackward(const attnfuzz_call* call);  // Likewise its `backward`.

// Writes out and lse for a job that Launch has checked.
void Attend(const Job& job);

}  // namespace attnfuzz::kernel::zoo
