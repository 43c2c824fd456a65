/* A correct f32 kernel under several names, each of which misbehaves in one way that is not about attention. */
#include <attnfuzz_plugin.h>
#include <fcntl.h>
#include <fenv.h>
#include <float.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif

#include "attend_row.h"

#ifndef MAJOR
#define MAJOR ATTNFUZZ_ABI_MAJOR
#endif

static int is(const attnfuzz_call* call, const char* name) { return strcmp(call->user, name) == 0; }

/* Appends the process, the time and shape to the file $UNRULY_LOG: evidence of what ran that owes nothing to attnfuzz.
 */
static void record(int q_len, int kv_len, int dim) {
  const char* path = getenv("UNRULY_LOG");
  if (path == NULL) return;
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  const int log = open(path, O_WRONLY | O_APPEND | O_CREAT, 0600);
  dprintf(log, "%d %.3f %d %d %d\n", getpid(), now.tv_sec + 1e-9 * now.tv_nsec, q_len, kv_len, dim);
  close(log);
}

static void* idle(void* unused) {
  while (1) pause();
  return unused;
}

/* Leaves a child, and a daemon in a session of its own. */
static void breed(void) {
  if (fork() == 0) idle(NULL);
  if (fork() != 0) return;
  setsid();
  if (fork() == 0) idle(NULL);
  _exit(0);
}

/* Returns whether there is no more of what it leaks, by limits such as a machine would set. */
static int leak(const attnfuzz_call* call, int calls) {
  pthread_t thread;
  if (is(call, "leaks_files")) return open("/dev/null", O_RDONLY) > 1000;
  if (is(call, "leaks_threads")) return pthread_create(&thread, NULL, idle, NULL) != 0;
  if (is(call, "leaks_memory")) {
    volatile char* block = malloc(16 << 20);
    for (int n = 0; n < 16 << 20; n += 4096) block[n] = 1;
  }
  return is(call, "leaks_memory") && calls > 256;
}

static int32_t run(const attnfuzz_call* call) {
  const attnfuzz_tensor *q = attnfuzz_find_tensor(call, "q"), *k = attnfuzz_find_tensor(call, "k");
  const int64_t q_len = q->shape[2], dim = q->shape[3], kv_len = k->shape[2];
  const char* splits = attnfuzz_find_param(call, "splits");
  int64_t keys = kv_len;
  static int calls = 0;
  ++calls;
  record(q_len, kv_len, dim);

  if (leak(call, calls)) return attnfuzz_decline(call, ATTNFUZZ_ERROR, "nothing left");
  if (is(call, "breeds") && calls == 1) breed();
  if (is(call, "waits") && calls == 1) close(creat("waiting", 0600));
  while (is(call, "waits") && access("go", F_OK) != 0) usleep(1000);
  /* Once it has failed, it hangs in every call, which keeps its finding in the minimizer. */
  if (is(call, "sticks") && access("stuck", F_OK) == 0) close(creat("shrinking", 0600)), idle(NULL);
  if (is(call, "sticks") && kv_len > 40) close(creat("stuck", 0600)), keys = 1;
#ifdef _OPENMP
  if (omp_get_max_threads() != atoi(getenv("UNRULY_THREADS"))) return attnfuzz_decline(call, ATTNFUZZ_ERROR, "threads");
#endif
  if (is(call, "crashes") && kv_len > 40) raise(SIGSEGV);
  if (is(call, "exits") && kv_len > 40) exit(0);
  while ((is(call, "hangs") && kv_len > 40) || (is(call, "hangs_later") && kv_len > 100)) pause();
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
  volatile float smallest = FLT_MIN;
  if (smallest / 2 == 0) return attnfuzz_decline(call, ATTNFUZZ_ERROR, "stale flush-to-zero");
#ifdef __SSE__
  if (is(call, "flushes")) _mm_setcsr(_mm_getcsr() | 0x8040);
#endif
  return ATTNFUZZ_OK;
}

#define KERNEL(text) {.size = sizeof(attnfuzz_kernel), .name = #text, .run = run, .domain = "dtype=f32", .user = #text}

const attnfuzz_plugin* attnfuzz_get_plugin(void) {
  static const attnfuzz_kernel kernels[] = {
      KERNEL(behaves),       KERNEL(crashes),      KERNEL(exits),       KERNEL(hangs),     KERNEL(refuses),
      KERNEL(picky),         KERNEL(floods),       KERNEL(forks),       KERNEL(rounds_up), KERNEL(two_faults),
      KERNEL(splits),        KERNEL(flushes),      KERNEL(breeds),      KERNEL(sticks),    KERNEL(leaks_files),
      KERNEL(leaks_threads), KERNEL(leaks_memory), KERNEL(hangs_later), KERNEL(waits)};
  static const attnfuzz_plugin plugin = {MAJOR, ATTNFUZZ_ABI_MINOR, sizeof kernels / sizeof kernels[0], kernels};
  return &plugin;
}
