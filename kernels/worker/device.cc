#include "kernels/worker/device.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "base/errors.h"

namespace attnfuzz::cuda {
namespace {

constexpr int64_t kLeastKeptBytes = 1 << 21, kMostKeptBytes = 1 << 28;
constexpr int64_t kCopiedGap = 1 << 12;  // Copying this much for nothing is quicker than another copy.
constexpr int64_t kFrameAlignment = 64;

int Ordinal(const std::string& name) {
  if (name == "cuda") return 0;
  if (name.starts_with("cuda:")) {
    int ordinal = 0;
    const auto [end, error] = std::from_chars(name.data() + 5, name.data() + name.size(), ordinal);
    if (error == std::errc() && *end == '\0' && ordinal >= 0) return ordinal;
  }
  throw InputError("a plugin's --device is cpu, cuda or cuda:N, not '{}'", name);
}

int CountDevices() {
  const CUresult result = Api().cuInit(0);
  if (result == kNoDevice) return 0;
  if (result == kStubLibrary)
    throw InputError("--device cuda needs the NVIDIA driver: the libcuda.so.1 that was found is the toolkit's stub");
  Check(result);
  int count = 0;
  Check(Api().cuDeviceGetCount(&count));
  return count;
}

void RequireDevice(int ordinal) {
  const int count = CountDevices();
  if (ordinal < count) return;
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::string hint = visible != nullptr ? fmt::format(" (CUDA_VISIBLE_DEVICES is '{}')", visible) : "";
  if (count == 0) throw InputError("--device cuda needs a GPU, and the NVIDIA driver finds none" + hint);
  throw InputError("there is no device cuda:{}: the NVIDIA driver finds only cuda:0{}{}", ordinal,
                   count > 1 ? fmt::format(" to cuda:{}", count - 1) : "", hint);
}

// From the first element to just past the last.
int64_t SpanBytes(const attnfuzz_tensor& tensor) {
  int64_t span = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return 0;
    span += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return span * SizeOf(static_cast<DType>(tensor.dtype));
}

void* AsPointer(CUdeviceptr address) { return std::bit_cast<void*>(address); }

}  // namespace

Device::Device(const std::string& name, bool exact_allocations) : exact_allocations_(exact_allocations) {
  const int ordinal = Ordinal(name);
  try {
    RequireDevice(ordinal);
    Open(ordinal);
  } catch (const Error& error) {
    throw InputError("cannot use the device {}: {}{}", name, error.what(),
                     error.code() == kOutOfMemory ? "; each job takes a context, so try fewer" : "");
  }
}

void Device::Open(int ordinal) {
  Check(Api().cuDeviceGet(&device_, ordinal));
  Check(Api().cuDevicePrimaryCtxRetain(&context_, device_));
  Check(Api().cuCtxSetCurrent(context_));
  // A blocking stream, so that its events also enclose a kernel that launches on the default stream.
  Check(Api().cuStreamCreate(&stream_, 0));
  Check(Api().cuEventCreate(&start_, 0));
  Check(Api().cuEventCreate(&stop_, 0));

  char name[256] = "";
  int version = 0;
  Check(Api().cuDeviceGetName(name, sizeof name - 1, device_));
  Check(Api().cuDriverGetVersion(&version));
  versions_ = {{"gpu", name}, {"cuda_driver", fmt::format("{}.{}", version / 1000, version % 1000 / 10)}};
  if (const std::string release = DriverRelease(); !release.empty()) versions_["driver"] = release;
}

std::pair<int64_t, int64_t> Device::FreeAndTotal() const {
  size_t free = 0, total = 0;
  Check(Api().cuMemGetInfo(&free, &total));
  return {free, total};
}

void Device::PlaceTogether(DecodedRequest& request, std::byte* arena) {
  const int64_t bytes = request.header().arena_bytes;
  const std::vector<Extent> extents = Merged(request.extents(), kCopiedGap);
  if (bytes > kMostKeptBytes) {
    temporary_.push_back(extents.size() > 1 ? Memory::Sparse(device_, bytes, extents) : Memory::Whole(bytes));
  } else if (kept_ == nullptr || kept_->bytes() < bytes) {
    kept_.reset();
    kept_ = Memory::Whole(static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, kLeastKeptBytes))));
  }
  const CUdeviceptr base = (temporary_.empty() ? kept_ : temporary_.back())->address();
  for (const Extent& extent : extents) transfers_.push_back({arena + extent.begin, base + extent.begin, extent.size});
  for (attnfuzz_tensor& tensor : request.tensors())
    tensor.data = AsPointer(base + (static_cast<std::byte*>(tensor.data) - arena));
}

void Device::PlaceApart(DecodedRequest& request, std::byte* arena) {
  const auto first_of = [&](const attnfuzz_tensor* tensor) { return static_cast<std::byte*>(tensor->data) - arena; };
  // An allocation starts ahead of a misaligned tensor by just enough to keep it misaligned.
  const auto begin_of = [&](const attnfuzz_tensor* tensor) {
    return first_of(tensor) / kFrameAlignment * kFrameAlignment;
  };
  std::vector<attnfuzz_tensor*> tensors;
  for (attnfuzz_tensor& tensor : request.tensors()) tensors.push_back(&tensor);
  std::ranges::sort(tensors, {}, first_of);
  // Tensors that overlap stay together, or the stale copy of one would undo what is written to another.
  for (size_t next = 0, past = 0; next < tensors.size();) {
    const int64_t begin = begin_of(tensors[next]);
    int64_t end = begin;
    for (; past == next || (past < tensors.size() && begin_of(tensors[past]) < end); ++past)
      end = std::max(end, first_of(tensors[past]) + SpanBytes(*tensors[past]));
    const CUdeviceptr base = temporary_.emplace_back(Memory::Whole(end - begin))->address();
    for (const Extent& extent : request.extents()) {
      const int64_t from = std::max(extent.begin, begin), to = std::min(extent.begin + extent.size, end);
      if (from < to) transfers_.push_back({arena + from, base + (from - begin), to - from});
    }
    for (; next < past; ++next) tensors[next]->data = AsPointer(base + (first_of(tensors[next]) - begin));
  }
}

attnfuzz_call Device::Upload(DecodedRequest& request, std::byte* arena) {
  attnfuzz_call call = request.Bind(arena);
  call.stream = stream_;
  transfers_.clear();
  exact_allocations_ ? PlaceApart(request, arena) : PlaceTogether(request, arena);
  for (const Transfer& transfer : transfers_) Check(Api().cuMemcpyHtoD(transfer.device, transfer.host, transfer.bytes));
  Check(Api().cuCtxSynchronize());  // A copy returns before it lands, and a stream of the kernel's own would not wait.
  return call;
}

int64_t Device::Time(const std::function<void()>& launch) {
  Check(Api().cuEventRecord(start_, stream_));
  launch();
  Check(Api().cuCtxSetCurrent(context_));  // The kernel may have chosen another device.
  Check(Api().cuEventRecord(stop_, stream_));
  Check(Api().cuCtxSynchronize());
  float milliseconds = 0;
  Check(Api().cuEventElapsedTime(&milliseconds, start_, stop_));
  return std::llround(1e6 * milliseconds);
}

void Device::Download() {
  for (const Transfer& transfer : transfers_) Check(Api().cuMemcpyDtoH(transfer.host, transfer.device, transfer.bytes));
  temporary_.clear();
}

}  // namespace attnfuzz::cuda
