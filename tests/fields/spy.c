/* Computes nothing. For each call it logs the param `tag`, and a hash of all else that it was given. */
#include <attnfuzz_plugin.h>
#include <stdio.h>

static uint64_t hash;

static void add(const void* data, size_t size) {
  for (size_t n = 0; n < size; ++n) hash = (hash ^ ((const unsigned char*)data)[n]) * 0x100000001B3;
}

static void add_elements(const attnfuzz_tensor* x, int axis, int64_t at) {
  static const int bytes[] = {4, 2, 2, 8, 1, 4, 8, 2, 1, 1, 1, 1, 1};
  if (axis == x->rank) add((const char*)x->data + at * bytes[x->dtype], bytes[x->dtype]);
  for (int64_t n = 0; axis < x->rank && n < x->shape[axis]; ++n) add_elements(x, axis + 1, at + n * x->strides[axis]);
}

static int is_output(const char* name) {
  static const char* const names[] = {"out", "lse", "dq", "dk", "dv", "dsinks"};
  for (size_t n = 0; n < sizeof names / sizeof *names; ++n)
    if (strcmp(name, names[n]) == 0) return 1;
  return 0;
}

static int32_t run(const attnfuzz_call* call) {
  hash = 0;
  add(call->options, sizeof *call->options);
  for (int64_t n = 0; n < call->option_count; ++n) {
    const double value = attnfuzz_find_option(call, call->named_options[n].name, -1);
    add(&value, sizeof value);
  }
  for (int32_t n = 0; n < call->tensor_count; ++n) {
    const attnfuzz_tensor* x = call->tensors[n];
    const uintptr_t misalignment = (uintptr_t)x->data % 64;
    add(&misalignment, sizeof misalignment);
    add(x->strides, x->rank * sizeof *x->strides);
    if (!is_output(x->name)) add_elements(x, 0, 0);
  }
  FILE* log = fopen("calls.log", "a");
  fprintf(log, "%s %llx\n", attnfuzz_find_param(call, "tag"), (unsigned long long)hash);
  fclose(log);
  return attnfuzz_decline(call, ATTNFUZZ_ERROR, "logged");
}

const attnfuzz_plugin* attnfuzz_get_plugin(void) {
  static const attnfuzz_kernel kernel = {
      .size = sizeof kernel, .name = "spy", .run = run, .domain = DOMAIN, .backward = run};
  static const attnfuzz_plugin plugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, 1, &kernel};
  return &plugin;
}
