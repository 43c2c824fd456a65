/* A correct f32 kernel under several names, each of which misbehaves in one way that is not about attention. */
#include <attnfuzz_plugin.h>
#include <fenv.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifndef MAJOR
#define MAJOR ATTNFUZZ_ABI_MAJOR
#endif

static int is(const attnfuzz_call* call, const char* name) { return strcmp(call->user, name) == 0; }

static void attend(const float* q, const float* k, const float* v, float* out, int64_t keys, int64_t dim) {
  double peak = -INFINITY, sum = 0, *weighted = calloc(dim, sizeof(double));
  for (int64_t j = 0; j < keys; ++j) {
    double score = 0;
    for (int64_t c = 0; c < dim; ++c) score += (double)q[c] * k[j * dim + c] / sqrt((double)dim);
    const double next = fmax(peak, score), keep = exp(peak - next), weight = exp(score - next);
    for (int64_t c = 0; c < dim; ++c) weighted[c] = weighted[c] * keep + weight * v[j * dim + c];
    sum = sum * keep + weight;
    peak = next;
  }
  for (int64_t c = 0; c < dim; ++c) out[c] = (float)(weighted[c] / sum);
  free(weighted);
}

static int32_t run(const attnfuzz_call* call) {
  const attnfuzz_tensor *q = attnfuzz_find_tensor(call, "q"), *k = attnfuzz_find_tensor(call, "k");
  const int64_t q_len = q->shape[2], dim = q->shape[3], kv_len = k->shape[2];
  const char* splits = attnfuzz_find_param(call, "splits");
  int64_t keys = kv_len;

  if (is(call, "crashes") && kv_len > 40) raise(SIGSEGV);
  if (is(call, "exits") && kv_len > 40) exit(0);
  while (is(call, "hangs") && kv_len > 40) pause();
  if (is(call, "refuses")) return attnfuzz_decline(call, ATTNFUZZ_REFUSED, "not today");
  if (is(call, "picky") && dim % 8 != 0) return attnfuzz_decline(call, ATTNFUZZ_REFUSED, "<b>head size</b>\033[2J");
  for (int line = 0; is(call, "floods") && line < 2000; ++line) puts("all work and no play makes a full pipe");
  if (is(call, "forks") && fork() == 0) _exit(0);
  if (is(call, "two_faults") && (kv_len > 100 || (kv_len == 9 && q_len == 1))) --keys;
  if (is(call, "splits") && splits != NULL && atoi(splits) >= 4 && kv_len > 4) --keys;

  const float *queries = q->data, *key_rows = k->data, *values = attnfuzz_find_tensor(call, "v")->data;
  float* out = attnfuzz_find_tensor(call, "out")->data;
  for (int64_t row = 0; row < q->shape[0] * q->shape[1] * q_len; ++row) {
    const int64_t first = row / q_len * kv_len * dim;
    attend(queries + row * dim, key_rows + first, values + first, out + row * dim, keys, dim);
  }
  if (is(call, "rounds_up") && fegetround() != FE_TONEAREST)
    return attnfuzz_decline(call, ATTNFUZZ_ERROR, "stale mode");
  if (is(call, "rounds_up")) fesetround(FE_UPWARD);
  return ATTNFUZZ_OK;
}

#define KERNEL(text) {.size = sizeof(attnfuzz_kernel), .name = #text, .run = run, .domain = "dtype=f32", .user = #text}

const attnfuzz_plugin* attnfuzz_get_plugin(void) {
  static const attnfuzz_kernel kernels[] = {KERNEL(behaves),   KERNEL(crashes),    KERNEL(exits),  KERNEL(hangs),
                                            KERNEL(refuses),   KERNEL(picky),      KERNEL(floods), KERNEL(forks),
                                            KERNEL(rounds_up), KERNEL(two_faults), KERNEL(splits)};
  static const attnfuzz_plugin plugin = {MAJOR, ATTNFUZZ_ABI_MINOR, sizeof kernels / sizeof kernels[0], kernels};
  return &plugin;
}
