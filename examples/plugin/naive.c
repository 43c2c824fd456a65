/* A whole attnfuzz plugin: f32 attention with an online softmax, one key at a time. */
#include <attnfuzz_plugin.h>
#include <math.h>

/* One query against `keys` rows of k and v. */
static void attend(const float* q, const float* k, const float* v, float* out, int64_t keys, int64_t dim, float scale) {
  float peak = -INFINITY, sum = 0;
  for (int64_t c = 0; c < dim; ++c) out[c] = 0;
  for (int64_t j = 0; j < keys; ++j) {
    float score = 0;
    for (int64_t c = 0; c < dim; ++c) score += q[c] * k[j * dim + c];
    score *= scale;
    const float next = fmaxf(peak, score), keep = expf(peak - next), weight = expf(score - next);
    for (int64_t c = 0; c < dim; ++c) out[c] = out[c] * keep + weight * v[j * dim + c];
    sum = sum * keep + weight;
    peak = next;
  }
  for (int64_t c = 0; c < dim; ++c) out[c] /= sum;
}

/* The domain below names no strides, layouts or grouped heads, so every tensor is a contiguous [B, H, S, D]. */
static int32_t run(const attnfuzz_call* call) {
  const attnfuzz_tensor *q = attnfuzz_find_tensor(call, "q"), *k = attnfuzz_find_tensor(call, "k");
  const float *queries = q->data, *keys = k->data, *values = attnfuzz_find_tensor(call, "v")->data;
  float* out = attnfuzz_find_tensor(call, "out")->data;
  const int64_t heads = q->shape[0] * q->shape[1], q_len = q->shape[2], kv_len = k->shape[2], dim = q->shape[3];
  const float scale = (float)(call->options->has_scale ? call->options->scale : 1 / sqrt((double)dim));

  for (int64_t h = 0; h < heads; ++h) {
    for (int64_t i = 0; i < q_len; ++i) {
      const int64_t row = (h * q_len + i) * dim, first_key = h * kv_len * dim;
      const int64_t seen = call->options->causal == ATTNFUZZ_TOP_LEFT && i < kv_len ? i + 1 : kv_len;
      attend(queries + row, keys + first_key, values + first_key, out + row, seen, dim, scale);
    }
  }
  return ATTNFUZZ_OK;
}

const attnfuzz_plugin* attnfuzz_get_plugin(void) {
  static const attnfuzz_kernel kernel = {
      .size = sizeof(attnfuzz_kernel),
      .name = "naive",
      .run = run,
      .domain = "dtype=f32 causal=none,top_left scale=any",
  };
  static const attnfuzz_plugin plugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, 1, &kernel};
  return &plugin;
}
