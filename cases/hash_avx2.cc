// XXH3 as compiled for AVX2, which checks a frame faster. It includes nothing that other files could share.
#ifdef __x86_64__
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace attnfuzz {

uint64_t HashWithAvx2(const void* data, size_t size, uint64_t seed) { return XXH3_64bits_withSeed(data, size, seed); }

}  // namespace attnfuzz
#endif
