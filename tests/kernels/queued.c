/* Correct f32 kernels that wait for a call in the middle of a batch. From then on, each misbehaves on that call's
   shape, which it writes to the file `doomed`. They also log each call to `calls`. */
#define _GNU_SOURCE
#include <attnfuzz_plugin.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "attend_row.h"

/* The bytes of requests that wait in the worker's socket. */
static int waiting(void) {
  int bytes = 0;
  ioctl(3, FIONREAD, &bytes);
  return bytes;
}

static int is_doomed(const char* shape, int is_middle) {
  char doomed[64] = "";
  FILE* file = fopen("doomed", is_middle ? "a+" : "r");
  if (file == NULL) return 0;
  if (fgets(doomed, sizeof doomed, file) == NULL) fputs(strcpy(doomed, shape), file);
  fclose(file);
  return strcmp(doomed, shape) == 0;
}

static int32_t run(const attnfuzz_call* call) {
  const attnfuzz_tensor *q = attnfuzz_find_tensor(call, "q"), *k = attnfuzz_find_tensor(call, "k");
  const int64_t q_len = q->shape[2], dim = q->shape[3], kv_len = k->shape[2], rows = q->shape[0] * q->shape[1] * q_len;
  const float *queries = q->data, *keys = k->data, *values = attnfuzz_find_tensor(call, "v")->data;
  float* out = attnfuzz_find_tensor(call, "out")->data;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = row / q_len * kv_len * dim;
    attend(queries + row * dim, keys + first, values + first, out + row * dim, kv_len, dim);
  }

  static int calls = 0, last_waiting = 0;
  char shape[64];
  snprintf(shape, sizeof shape, "%d %d %d", (int)q_len, (int)kv_len, (int)dim);
  const int now_waiting = waiting(), is_middle = ++calls > 600 && last_waiting > 0 && now_waiting > 0;
  last_waiting = now_waiting;
  FILE* log = fopen("calls", "a");
  fprintf(log, "%s,%d,%d,%p\n", shape, now_waiting, sched_getscheduler(0), q->data);
  fclose(log);
  static float* last_q = NULL;
  float* earlier_q = last_q;
  last_q = q->data;
  if (strcmp(call->user, "behaves") == 0 || !is_doomed(shape, is_middle)) return ATTNFUZZ_OK;

  const int runs_away = strcmp(call->user, "runs_away") == 0;
  if (runs_away && is_middle) earlier_q[0] = 1e4F;
  if (runs_away || strcmp(call->user, "crashes") == 0) raise(SIGSEGV);
  while (strcmp(call->user, "hangs") == 0) pause();
  out[rows * dim] = 0;
  if (is_middle) ((float*)q->data)[1 << 17] = 1e4F; /* Into the Q of the next frame. */
  return ATTNFUZZ_OK;
}

#define KERNEL(text) {.size = sizeof(attnfuzz_kernel), .name = #text, .run = run, .domain = "dtype=f32", .user = #text}

const attnfuzz_plugin* attnfuzz_get_plugin(void) {
  static const attnfuzz_kernel kernels[] = {KERNEL(behaves), KERNEL(crashes), KERNEL(hangs), KERNEL(overruns),
                                            KERNEL(runs_away)};
  static const attnfuzz_plugin plugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, sizeof kernels / sizeof kernels[0],
                                         kernels};
  return &plugin;
}
