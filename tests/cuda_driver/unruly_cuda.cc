// A correct f32 kernel for the device "cuda" under several names, each of which misbehaves in one way. It reaches its
// tensors through the driver alone and computes on the host, so one build runs on the mock driver and on a GPU.
#include <attnfuzz_plugin.h>
#include <dlfcn.h>

#include <bit>
#include <cmath>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace {

constexpr const char* kPtx = R"(
.version 7.0
.target sm_75
.address_size 64
.visible .entry stray_store(.param .u64 at) {
  .reg .u64 %address;
  ld.param.u64 %address, [at];
  st.global.u64 [%address], %address;
  ret;
}
.visible .entry spin(.param .u64 at) {
  .reg .u64 %address, %value;
  .reg .pred %again;
  ld.param.u64 %address, [at];
top:
  ld.volatile.global.u64 %value, [%address];
  setp.ne.u64 %again, %value, 12345;
  @%again bra top;
  ret;
}
)";

template <typename... Arguments>
void Driver(const char* symbol, Arguments... arguments) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (const int error = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, symbol))(arguments...))
    throw std::runtime_error(std::string(symbol) + " gave " + std::to_string(error));
}

void Launch(const char* name, void* address, void* stream) {
  void *module = nullptr, *function = nullptr, *arguments[] = {&address};
  Driver("cuModuleLoadData", &module, kPtx);
  Driver("cuModuleGetFunction", &function, module, name);
  Driver("cuLaunchKernel", function, 1U, 1U, 1U, 1U, 1U, 1U, 0U, stream, &arguments[0], nullptr);
}

float* Row(const attnfuzz_tensor& t, int64_t b, int64_t h, int64_t i) {
  return static_cast<float*>(t.data) + b * t.strides[0] + h * t.strides[1] + i * t.strides[2];
}

// The domain leaves out `inner` strides, so a row is contiguous.
std::vector<float> Fetch(const attnfuzz_tensor& t, int64_t b, int64_t h) {
  std::vector<float> rows(t.shape[2] * t.shape[3]);
  for (int64_t i = 0; i < t.shape[2]; ++i)
    Driver("cuMemcpyDtoH_v2", &rows[i * t.shape[3]], Row(t, b, h, i), t.shape[3] * sizeof(float));
  return rows;
}

std::vector<float> Attend(const float* q, const std::vector<float>& k, const std::vector<float>& v, int64_t dim) {
  double peak = -INFINITY, sum = 0;
  std::vector<double> weighted(dim);
  for (size_t key = 0; key < k.size(); key += dim) {
    double score = 0;
    for (int64_t c = 0; c < dim; ++c) score += static_cast<double>(q[c]) * k[key + c] / std::sqrt(dim);
    const double next = std::fmax(peak, score), keep = std::exp(peak - next), weight = std::exp(score - next);
    for (int64_t c = 0; c < dim; ++c) weighted[c] = weighted[c] * keep + weight * v[key + c];
    sum = sum * keep + weight;
    peak = next;
  }
  for (double& value : weighted) value /= sum;
  return {weighted.begin(), weighted.end()};
}

// Where q lies, as JSON.
std::string Placement(const attnfuzz_tensor& q) {
  char* base = nullptr;
  size_t bytes = 0;
  Driver("cuMemGetAddressRange_v2", &base, &bytes, q.data);
  const auto text = [](auto number) { return std::to_string(number); };
  return "[" + text(std::bit_cast<uintptr_t>(q.data) % 64) + ", " + text(q.strides[2]) + ", " +
         text(base + bytes - static_cast<char*>(q.data)) + "]";
}

int32_t Serve(const attnfuzz_call& call) {
  const std::string_view name = static_cast<const char*>(call.user);
  const attnfuzz_tensor &q = *attnfuzz_find_tensor(&call, "q"), &k = *attnfuzz_find_tensor(&call, "k");
  const attnfuzz_tensor &v = *attnfuzz_find_tensor(&call, "v"), &out = *attnfuzz_find_tensor(&call, "out");
  const int64_t dim = q.shape[3];
  const bool triggered = k.shape[2] > 40;
  if (call.stream == nullptr) throw std::runtime_error("no stream");
  if (name == "tells") return attnfuzz_decline(&call, ATTNFUZZ_ERROR, Placement(q).c_str());
  if (name == "strays_if_invalid") {
    Launch("stray_store", nullptr, call.stream);
    return ATTNFUZZ_REFUSED;
  }
  if (name == "strays" && triggered) {
    Launch("stray_store", nullptr, call.stream);
    return ATTNFUZZ_OK;
  }
  if (name == "hangs" && triggered) {
    Launch("spin", k.data, call.stream);
    return ATTNFUZZ_OK;
  }
  if (name == "forgets" && triggered) return ATTNFUZZ_OK;

  if (name.ends_with("workspace")) {
    void* workspace = nullptr;
    try {
      Driver("cuMemAlloc_v2", &workspace, size_t{32} << 20);
    } catch (const std::runtime_error&) {
      if (name == "ignores_workspace") return ATTNFUZZ_OK;
      if (name == "assumes_workspace") {
        Launch("stray_store", nullptr, call.stream);
        return ATTNFUZZ_OK;
      }
      return attnfuzz_decline(&call, ATTNFUZZ_ERROR,
                              name == "names_workspace" ? "cudaMalloc: out of memory" : "failed");
    }
    Driver("cuMemFree_v2", workspace);
  }

  static void* own_stream = nullptr;
  if (own_stream == nullptr) Driver("cuStreamCreate", &own_stream, 1U);  // It waits for no other.
  for (int64_t b = 0; b < q.shape[0]; ++b) {
    for (int64_t h = 0; h < q.shape[1]; ++h) {
      const std::vector<float> queries = Fetch(q, b, h), keys = Fetch(k, b, h), values = Fetch(v, b, h);
      for (int64_t i = 0; i < q.shape[2]; ++i) {
        Driver("cuMemcpyHtoDAsync_v2", Row(out, b, h, i), Attend(&queries[i * dim], keys, values, dim).data(),
               dim * sizeof(float), name == "own_stream" ? own_stream : call.stream);
      }
    }
  }
  const float stray = 12345;
  float* past_end = Row(out, out.shape[0] - 1, out.shape[1] - 1, out.shape[2] - 1) + dim;
  if (name == "overruns" && triggered) Driver("cuMemcpyHtoD_v2", past_end, &stray, sizeof stray);
  if (name == "scribbles" && triggered) Driver("cuMemcpyHtoD_v2", Row(k, 0, 0, 40), &stray, sizeof stray);
  if (void* lost = nullptr; name == "leaks") Driver("cuMemAlloc_v2", &lost, size_t{1} << 20);
  return ATTNFUZZ_OK;
}

int32_t Run(const attnfuzz_call* call) {
  try {
    return Serve(*call);
  } catch (const std::runtime_error& error) {
    return attnfuzz_decline(call, ATTNFUZZ_ERROR, error.what());
  }
}

constexpr attnfuzz_kernel Kernel(const char* name,
                                 const char* domain = "dtype=f32 layout=any strides!=inner offsets=any",
                                 const char* device = "cuda") {
  return {.size = sizeof(attnfuzz_kernel), .name = name, .run = Run, .domain = domain, .device = device, .user = name};
}

}  // namespace

const attnfuzz_plugin* attnfuzz_get_plugin() {
  static constexpr attnfuzz_kernel kKernels[] = {Kernel("behaves"),
                                                 Kernel("own_stream"),
                                                 Kernel("tells"),
                                                 Kernel("strays"),
                                                 Kernel("hangs"),
                                                 Kernel("forgets"),
                                                 Kernel("overruns"),
                                                 Kernel("scribbles"),
                                                 Kernel("leaks"),
                                                 Kernel("names_workspace"),
                                                 Kernel("needs_workspace"),
                                                 Kernel("assumes_workspace"),
                                                 Kernel("ignores_workspace"),
                                                 Kernel("strays_if_invalid", "invalid=any"),
                                                 Kernel("elsewhere", "", "tpu")};
  static constexpr attnfuzz_plugin kPlugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, std::size(kKernels), kKernels};
  return &kPlugin;
}
