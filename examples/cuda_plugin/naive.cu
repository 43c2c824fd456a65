// A whole attnfuzz plugin for a GPU: f32 attention with an online softmax, one thread for each query.
//
//   nvcc -shared -Xcompiler -fPIC -I kernels/include examples/cuda_plugin/naive.cu -o naive.so
//   attnfuzz fuzz -k ./naive.so
#include <attnfuzz_plugin.h>
#include <cuda_runtime.h>

#include <cmath>

namespace {

// The domain below names no strides, layouts or grouped heads, so every tensor is a contiguous [B, H, S, D].
struct Problem {
  const float *q, *k, *v;
  float* out;
  int64_t rows, q_len, kv_len, dim;
  float scale;
  bool causal;
};

__global__ void Attend(Problem p) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (row >= p.rows) return;
  const int64_t i = row % p.q_len, first_key = row / p.q_len * p.kv_len * p.dim;
  const int64_t keys = p.causal && i < p.kv_len ? i + 1 : p.kv_len;
  const float *q = p.q + row * p.dim, *k = p.k + first_key, *v = p.v + first_key;
  float* out = p.out + row * p.dim;

  float peak = -INFINITY, sum = 0;
  for (int64_t c = 0; c < p.dim; ++c) out[c] = 0;
  for (int64_t j = 0; j < keys; ++j) {
    float score = 0;
    for (int64_t c = 0; c < p.dim; ++c) score += q[c] * k[j * p.dim + c];
    score *= p.scale;
    const float next = fmaxf(peak, score), keep = expf(peak - next), weight = expf(score - next);
    for (int64_t c = 0; c < p.dim; ++c) out[c] = out[c] * keep + weight * v[j * p.dim + c];
    sum = sum * keep + weight;
    peak = next;
  }
  for (int64_t c = 0; c < p.dim; ++c) out[c] /= sum;
}

int32_t Run(const attnfuzz_call* call) {
  const auto data = [&](const char* name) { return static_cast<float*>(attnfuzz_find_tensor(call, name)->data); };
  const int64_t *q = attnfuzz_find_tensor(call, "q")->shape, *k = attnfuzz_find_tensor(call, "k")->shape;
  const attnfuzz_options& options = *call->options;
  Problem p = {data("q"), data("k"), data("v"), data("out"), q[0] * q[1] * q[2], q[2], k[2], q[3]};
  p.scale = static_cast<float>(options.has_scale ? options.scale : 1 / std::sqrt(p.dim));
  p.causal = options.causal == ATTNFUZZ_TOP_LEFT;

  constexpr int kThreads = 128;
  Attend<<<(p.rows + kThreads - 1) / kThreads, kThreads, 0, static_cast<cudaStream_t>(call->stream)>>>(p);
  // attnfuzz waits for the stream and sees a fault there, but only this runtime knows of a launch that it rejected.
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? ATTNFUZZ_OK : attnfuzz_decline(call, ATTNFUZZ_ERROR, cudaGetErrorName(error));
}

}  // namespace

const attnfuzz_plugin* attnfuzz_get_plugin() {
  static const attnfuzz_kernel kKernel = {.size = sizeof(attnfuzz_kernel),
                                          .name = "naive",
                                          .run = Run,
                                          .domain = "dtype=f32 causal=none,top_left scale=any",
                                          .device = "cuda"};
  static const attnfuzz_plugin kPlugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, 1, &kKernel};
  return &kPlugin;
}
