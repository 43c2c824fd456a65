// The zoo's reads and writes of codes and scales.
#pragma once

#include "kernels/zoo/variant.h"

namespace attnfuzz::kernel::zoo {

// `row` is key j of K or V, wherever the caller has found that.
void DecodeKey(const Job& job, bool of_v, char* row, int64_t b, int64_t kv_head, int64_t j, float* to);
void DecodeQuery(const Job& job, int64_t b, int64_t head, int64_t i, float* to);

// Puts new token i of K and V into a slot of the caches.
void AppendCodes(const Job& job, int64_t b, int64_t kv_head, int64_t i, int64_t slot);

}  // namespace attnfuzz::kernel::zoo
