// Which keys a query of the zoo's kernel sees, and with what bias.
#pragma once

#include <vector>

#include "kernels/zoo/variant.h"

namespace attnfuzz::kernel::zoo {

class Sight {
 public:
  void Aim(const Job& job, int64_t b, int64_t head, int64_t i);

  // What the length, the causal rule, the window and the chunk leave.
  Range band() const { return band_; }

  // What to add to the scores of one tile of keys. False if the query sees none of them.
  bool Bias(const Job& job, Range keys, float* bias) const;

  // How much higher than they should be ALiBi makes all the row's scores.
  float shift() const { return by_position_ ? slope_ * static_cast<float>(position_) : 0; }

 private:
  void ReadSlope(const Job& job, int64_t b, int64_t head);
  void ReadList(const Job& job, int64_t b);
  void ReadBlocks(const Job& job, int64_t b, int64_t head);
  void ReadMask(const Job& job, Range keys, float* bias) const;
  void HideOutsideBand(const Job& job, Range keys, float* bias) const;

  int64_t query_ = 0, length_ = 0, position_ = 0;
  float slope_ = 0;
  bool by_position_ = false;
  Range band_;
  const char* mask_row_ = nullptr;
  std::vector<uint8_t> kept_;  // The sparse form: by key block.
  std::vector<float> listed_;  // With key lists: 0 or -infinity for each key.
};

}  // namespace attnfuzz::kernel::zoo
