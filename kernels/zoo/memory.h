// The zoo's reads and writes. A wrong read outside its tensor gives zeros, as a bounds-checked load on a GPU does, and
// a wrong write stays within its tensor's guards. So a fault looks the same wherever the memory happens to lie.
#pragma once

#include <vector>

#include "kernels/zoo/variant.h"

namespace attnfuzz::kernel::zoo {

// From the first element to just past the last.
int64_t BytesOf(const View& view);

// The first step of the cache form. Does nothing in the others.
void Append(const Job& job);

int64_t KvHeadOf(const Job& job, int64_t head);

// One head's keys and values in f32.
class Staged {
 public:
  void Load(const Job& job, int64_t b, int64_t kv_head);

  int64_t count() const { return count_; }  // Of keys. Only a fault makes it differ from the sequence's length.
  const float* Keys(int64_t j) const { return k_.data() + KeyStart(j); }  // As Dots takes them, to the tile's end.
  const float* Values(int64_t j) const { return v_.data() + j * v_dim_; }

 private:
  int64_t KeyStart(int64_t j) const { return j / kKeyTile * kKeyTile * head_dim_ + j % kKeyTile; }

  std::vector<float> k_, v_, row_;
  int64_t count_ = 0, head_dim_ = 0, v_dim_ = 0;
};

// Returns what remains of the scale, to be applied to the dot products.
float LoadQuery(const Job& job, int64_t b, int64_t head, int64_t i, float* query);

void StoreResult(const Job& job, int64_t b, int64_t head, int64_t i, float* out, float lse);

}  // namespace attnfuzz::kernel::zoo
