/* A correct tiled kernel for f32 and bf16, with switches that each stand for a commit that changes it:
 *
 *   -DLOSS         about 3% more error in bf16 past 1,024 keys, still within the budget. -DLOSS_STEPS=N: about N%
 *   -DFAULT        drops the last key in f32 past 2,048 keys
 *   -DTRUNCATE     rounds bf16 towards zero
 *   -DRANDOM_TILE  picks its tile size on each start, as an autotuner does. -DTILE=N pins it
 *   -DSLOW         takes 20% longer
 */
#include <attnfuzz_plugin.h>
#include <math.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#ifndef TILE
#define TILE 64
#endif
#if defined(LOSS) && !defined(LOSS_STEPS)
#define LOSS_STEPS 3
#endif

enum { kMaxTile = 256, kMaxDim = 128, kLanes = 8 };

static int64_t tile = TILE;

static float from_bf16(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

static uint16_t to_bf16(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
#ifndef TRUNCATE
  bits += 0x7fff + (bits >> 16 & 1);
#endif
  return (uint16_t)(bits >> 16);
}

/* The tensor as floats, which the caller frees. */
static float* widen(const attnfuzz_tensor* t) {
  const int64_t count = t->shape[0] * t->shape[1] * t->shape[2] * t->shape[3];
  float* wide = malloc(count * sizeof(float));
  if (t->dtype == ATTNFUZZ_F32) return memcpy(wide, t->data, count * sizeof(float));
  for (int64_t i = 0; i < count; ++i) wide[i] = from_bf16(((const uint16_t*)t->data)[i]);
  return wide;
}

static float dot(const float* a, const float* b, int64_t dim) {
  float lanes[kLanes] = {0}, sum = 0;
  for (int64_t c = 0; c < dim; c += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += a[c + lane] * b[c + lane];
  }
  for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
  return sum;
}

/* One row. With `narrow`, the weights are rounded to bf16 before they meet V. */
static void attend(const float* q, const float* k, const float* v, float* out, int64_t keys, int64_t dim, int narrow) {
  float peak = -INFINITY, sum = 0, weighted[kMaxDim] = {0}, scores[kMaxTile];
  const float scale = 1 / sqrtf((float)dim);
  for (int64_t first = 0; first < keys; first += tile) {
    const int64_t count = keys - first < tile ? keys - first : tile;
    float next = peak;
    for (int64_t j = 0; j < count; ++j) {
      scores[j] = dot(q, k + (first + j) * dim, dim) * scale;
      next = scores[j] > next ? scores[j] : next;
    }
    const float keep = expf(peak - next);
    sum *= keep;
    for (int64_t c = 0; c < dim; ++c) weighted[c] *= keep;
    for (int64_t j = 0; j < count; ++j) {
      const float exact = expf(scores[j] - next), weight = narrow ? from_bf16(to_bf16(exact)) : exact;
      const float* row = v + (first + j) * dim;
      sum += exact;
      for (int64_t c = 0; c < dim; c += kLanes) {
        for (int lane = 0; lane < kLanes; ++lane) weighted[c + lane] += weight * row[c + lane];
      }
    }
    peak = next;
  }
  for (int64_t c = 0; c < dim; ++c) out[c] = weighted[c] / sum;
}

/* Zero-mean noise before the output is rounded, as a sloppier reciprocal would add. */
static float blur(float x, int64_t index, int64_t kv_len) {
#ifdef LOSS_STEPS
  const float noise = (float)((uint32_t)index * 2654435761U) / 2147483648.0F - 1;
  if (kv_len > 1024) return x * (1 + noise * 5.1e-4F * sqrtf(LOSS_STEPS));
#endif
  (void)index, (void)kv_len;
  return x;
}

static int32_t run(const attnfuzz_call* call) {
  const attnfuzz_tensor *q = attnfuzz_find_tensor(call, "q"), *k = attnfuzz_find_tensor(call, "k");
  const int64_t q_len = q->shape[2], dim = q->shape[3], kv_len = k->shape[2], rows = q->shape[0] * q->shape[1] * q_len;
  const int narrow = q->dtype == ATTNFUZZ_BF16;
  int64_t keys = kv_len;
#ifdef FAULT
  if (!narrow && kv_len > 2048) --keys;
#endif
#ifdef SLOW
  const clock_t start = clock();
#endif

  float *queries = widen(q), *key_rows = widen(k), *values = widen(attnfuzz_find_tensor(call, "v")), row_out[kMaxDim];
  void* out = attnfuzz_find_tensor(call, "out")->data;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = row / q_len * kv_len * dim;
    attend(queries + row * dim, key_rows + first, values + first, row_out, keys, dim, narrow);
    if (!narrow) memcpy((float*)out + row * dim, row_out, dim * sizeof(float));
    for (int64_t c = 0; narrow && c < dim; ++c) {
      ((uint16_t*)out)[row * dim + c] = to_bf16(blur(row_out[c], row * dim + c, kv_len));
    }
  }
  free(queries), free(key_rows), free(values);

#ifdef SLOW
  for (const clock_t end = start + (clock() - start) * 6 / 5; clock() < end;) continue;
#endif
  return ATTNFUZZ_OK;
}

const attnfuzz_plugin* attnfuzz_get_plugin(void) {
  static const attnfuzz_kernel kernel = {.size = sizeof(attnfuzz_kernel),
                                         .name = "attend",
                                         .run = run,
                                         .domain = "dtype=f32,bf16 head_dim<=128 head_dim%8=0"};
  static const attnfuzz_plugin plugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, 1, &kernel};
#ifdef RANDOM_TILE
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  tile = 32 << (now.tv_nsec / 1000 + getpid()) % 4;
#endif
  return &plugin;
}
