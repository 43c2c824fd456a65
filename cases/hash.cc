// XXH3. Every instruction set gives the same hash.
#include "cases/tensor.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace attnfuzz {

#ifdef __x86_64__
uint64_t HashWithAvx2(const void* data, size_t size, uint64_t seed);
#endif

uint64_t HashBytes(const void* data, size_t size, uint64_t seed) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return HashWithAvx2(data, size, seed);
#endif
  return XXH3_64bits_withSeed(data, size, seed);
}

}  // namespace attnfuzz
