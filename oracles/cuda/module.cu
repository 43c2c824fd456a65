// The module cuda_oracle.so: device memory, copies and launches.
#include <cuda_runtime.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "oracles/cuda/products.cuh"
#include "oracles/cuda/weights.cuh"

namespace attnfuzz::device {
namespace {

void Check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Clears one that leaves the context usable.
  throw std::runtime_error(std::string(doing) + ": " + cudaGetErrorString(error));
}

// Device memory that is kept for the next call, unless it is large.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  ~Buffer() { Free(); }

  template <typename T>
  T* Take(size_t count) {
    if (count * sizeof(T) > size_) {
      Free();
      const size_t size = count * sizeof(T) + count * sizeof(T) / 8;
      Check(cudaMalloc(&memory_, size), "allocating device memory");
      size_ = size;
    }
    return static_cast<T*>(memory_);
  }

  // Null for no elements. The copy waits for the kernels that still read the old contents.
  template <typename T>
  const T* Upload(const T* from, size_t count) {
    if (count == 0) return nullptr;
    Check(cudaMemcpy(Take<T>(count), from, count * sizeof(T), cudaMemcpyHostToDevice), "copying to the device");
    return static_cast<T*>(memory_);
  }
  const void* Upload(Bytes bytes) { return Upload(bytes.data, bytes.size); }
  template <typename T>
  const T* Upload(const std::vector<T>& from) {
    return Upload(from.data(), from.size());
  }

  template <typename T>
  void Download(T* to, size_t count) const {
    if (count > 0) Check(cudaMemcpy(to, memory_, count * sizeof(T), cudaMemcpyDeviceToHost), "copying from the device");
  }

  // The kernels under test need the same memory, and so do the other jobs.
  void Trim() {
    if (size_ > size_t{64} << 20) Free();
  }

 private:
  void Free() {
    if (size_ > 0) cudaFree(memory_);
    memory_ = nullptr;
    size_ = 0;
  }

  void* memory_ = nullptr;
  size_t size_ = 0;
};

using Kernel = void (*)(View);

Kernel ForType(DType dtype, Kernel f16, Kernel bf16, Kernel f32) {
  if (dtype == DType::kF16) return f16;
  return dtype == DType::kBF16 ? bf16 : f32;
}

class CudaOracle final : public Oracle {
 public:
  explicit CudaOracle(int ordinal) : ordinal_(ordinal) { Check(cudaSetDevice(ordinal), "opening the device"); }

  void Begin(const Problem& problem, const Inputs& inputs) override {
    Check(cudaSetDevice(ordinal_), "opening the device");
    View& call = call_.emplace(View{problem});
    call.q = q_.Upload(inputs.q);
    call.k = k_.Upload(inputs.k);
    call.v = v_.Upload(inputs.v);
    call.mask = mask_.Upload(inputs.mask);
    call.lists = static_cast<const uint16_t*>(lists_.Upload(inputs.lists));
    call.results = results_.Take<RowResult>(call.rows);
    call.out = out_.Take<double>(call.rows * call.v_dim);
    call.budget = budget_.Take<double>(call.rows * call.v_dim);
    const int64_t keys = call.batch * call.kv_heads * call.kv_len;
    call.key_sums = call.arithmetic.Has(kPrescale) ? key_sums_.Take<double>(keys) : nullptr;
    call.value_squares = value_squares_.Take<double>(keys);
    Launch(SumKeys, (keys + kThreads - 1) / kThreads);
  }

  void Compute(const Slab& slab) override {
    View& call = call_.value();
    call.slab_rows = rows_.Upload(slab.rows);
    call.blocks = blocks_.Upload(slab.blocks);
    call.chunks = chunks_.Upload(slab.chunks);
    call.stretches = stretches_.Upload(slab.stretches);
    call.scores = scores_.Take<Pair>(slab.scores);
    call.partials = partials_.Take<Pair>(slab.stretches.size() * kRows * call.v_dim);
    call.sums = sums_.Take<RowSums>(slab.rows.size());
    using enum DType;
    Launch(ForType(call.dtype, MultiplyByKeys<kF16>, MultiplyByKeys<kBF16>, MultiplyByKeys<kF32>), slab.chunks.size());
    Launch(WeighRows, slab.rows.size());
    Launch(ForType(call.dtype, MultiplyByValues<kF16>, MultiplyByValues<kBF16>, MultiplyByValues<kF32>),
           slab.stretches.size() * ChannelTiles(call));
    Launch(WriteRows, slab.rows.size());
  }

  void Finish(RowResult* rows, double* out, double* budget) override {
    const View& call = call_.value();
    results_.Download(rows, call.rows);
    out_.Download(out, call.rows * call.v_dim);
    budget_.Download(budget, call.rows * call.v_dim);
    for (Buffer* buffer : {&q_, &k_, &v_, &mask_, &lists_, &key_sums_, &value_squares_, &scores_, &partials_, &results_,
                           &out_, &budget_})
      buffer->Trim();
  }

 private:
  void Launch(Kernel kernel, size_t blocks) const {
    if (blocks == 0) return;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(kThreads);
    Check(cudaLaunchKernelEx(&config, kernel, call_.value()), "launching a kernel");
  }

  const int ordinal_;
  std::optional<View> call_;
  Buffer q_, k_, v_, mask_, lists_, key_sums_, value_squares_, results_, out_, budget_;
  Buffer rows_, blocks_, chunks_, stretches_, scores_, partials_, sums_;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) Oracle* attnfuzz_open_cuda_oracle(int ordinal) {
  return new CudaOracle(ordinal);
}

}  // namespace attnfuzz::device
