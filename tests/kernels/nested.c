/* Fails only where five conditions hold, each in a branch of its own. Built with coverage counters, it shows what edge
 * feedback is worth. It computes nothing: its domain has one key, so the answer is V. */
#include <attnfuzz_plugin.h>

static volatile int depth;

static int32_t run(const attnfuzz_call* call) {
  const attnfuzz_tensor *v = attnfuzz_find_tensor(call, "v"), *out = attnfuzz_find_tensor(call, "out");
  const int64_t batch = out->shape[0], heads = out->shape[1], q_len = out->shape[2], dim = out->shape[3];
  if (batch == 3) {
    depth = 1;
    if (dim % 16 == 8) {
      depth = 2;
      if (q_len % 8 == 7) {
        depth = 3;
        if (heads == 2) {
          depth = 4;
          if (v->dtype == ATTNFUZZ_BF16) return attnfuzz_decline(call, ATTNFUZZ_ERROR, "reached");
        }
      }
    }
  }
  const int64_t bytes = dim * (v->dtype == ATTNFUZZ_F32 ? 4 : 2);
  for (int64_t row = 0; row < batch * heads * q_len; ++row) {
    memcpy((char*)out->data + row * bytes, (const char*)v->data + row / q_len * bytes, bytes);
  }
  return ATTNFUZZ_OK;
}

const attnfuzz_plugin* attnfuzz_get_plugin(void) {
  static const attnfuzz_kernel kernel = {
      .size = sizeof(attnfuzz_kernel), .name = "nested", .run = run, .domain = "kv_len=1 nan_q=none"};
  static const attnfuzz_plugin plugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, 1, &kernel};
  return &plugin;
}
