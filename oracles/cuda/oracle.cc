#include "oracles/cuda/oracle.h"

#include <dlfcn.h>

#include <algorithm>
#include <future>
#include <stdexcept>

#include "oracles/block_keys.h"
#include "oracles/block_order.h"
#include "oracles/cuda/device.h"
#include "oracles/sample.h"

namespace attnfuzz {
namespace {

static_assert(device::kRows <= kBlockRows && device::kKeys == kChunkKeys);

int64_t Place(const Tensor& tensor, const std::byte* element) { return (element - tensor.data) / SizeOf(tensor.dtype); }

device::Bytes BytesOf(const Tensor& tensor) {
  if (!tensor || tensor.Count() == 0) return {};
  const auto& shape = tensor.shape;
  const std::byte* last = tensor.At(shape[0] - 1, shape[1] - 1, shape[2] - 1, shape[3] - 1);
  return {tensor.data, static_cast<size_t>(last - tensor.data + SizeOf(tensor.dtype))};
}

device::Problem Describe(const Attention& a, const Expected& expected) {
  return {.arithmetic = Arithmetic(a, expected.allow),
          .dtype = a.dtype(),
          .mask_dtype = a.mask.dtype,
          .rows = std::ssize(expected.rows),
          .head_dim = a.head_dim(),
          .v_dim = a.v_dim(),
          .batch = a.batch(),
          .kv_heads = a.kv_heads(),
          .kv_len = a.k.shape[2],
          .k_strides = {a.k.strides[0], a.k.strides[1], a.k.strides[2]},
          .v_strides = {a.v.strides[0], a.v.strides[1], a.v.strides[2]},
          .mask_stride = a.mask ? a.MaskRow(0, 0, 0).strides[0] : 0,
          .block_k = a.block_k,
          .list_size = a.blocks.shape[3],
          .list_stride = a.blocks.strides[3]};
}

// Gathers blocks of rows into slabs, and hands each to the device when it is full.
class SlabSender {
 public:
  SlabSender(const Attention& attention, const Expected& expected, int64_t slab_bytes, device::Oracle& device)
      : a_(attention), expected_(expected), slab_bytes_(slab_bytes), device_(device) {}

  void Add(const Block& block) {
    const int64_t head = block.batch * a_.kv_heads() + block.kv_head;
    if (head != head_) {
      head_ = head;
      facts_ = InspectHead(a_, block.batch, block.kv_head, expected_.allow);
    }
    keys_.Plan(a_, block, expected_);
    const int64_t chunks = std::ssize(keys_.chunks()), first_chunk = std::ssize(slab_.chunks);
    const auto index = static_cast<int32_t>(slab_.blocks.size());
    slab_.blocks.push_back({.first_row = std::ssize(slab_.rows),
                            .rows = block.count,
                            .first_chunk = first_chunk,
                            .chunks = chunks,
                            .first_stretch = std::ssize(slab_.stretches),
                            .stretches = (chunks + device::kStretchChunks - 1) / device::kStretchChunks,
                            .k_at = Place(a_.k, a_.k.At(block.batch, block.kv_head)),
                            .v_at = Place(a_.v, a_.v.At(block.batch, block.kv_head)),
                            .first_key = head * a_.k.shape[2],
                            .scores_at = slab_.scores,
                            .tame_head = facts_.tame,
                            .row_budgets = facts_.row_budgets});
    for (int r = 0; r < block.count; ++r) slab_.rows.push_back(Describe(block.rows[r], index));
    for (const KeyRange keys : keys_.chunks()) {
      slab_.chunks.push_back({keys.begin, static_cast<int32_t>(keys.end - keys.begin), index});
    }
    for (int64_t n = 0; n < chunks; n += device::kStretchChunks) {
      const auto count = static_cast<int32_t>(std::min<int64_t>(device::kStretchChunks, chunks - n));
      slab_.stretches.push_back({first_chunk + n, count, index});
    }
    slab_.scores += block.count * chunks * kChunkKeys;
    const int64_t pairs = slab_.scores + std::ssize(slab_.stretches) * device::kRows * a_.v_dim();
    if (pairs * 2 * int64_t{sizeof(double)} >= slab_bytes_) Send();
  }

  void Send() {
    if (!slab_.rows.empty()) device_.Compute(slab_);
    slab_ = {};
  }

 private:
  device::Row Describe(size_t index, int64_t block) const {
    const auto b = expected_.rows[index].batch, h = expected_.rows[index].head, i = expected_.rows[index].query;
    const KeyRange band = a_.Band(b, i);
    return {.index = static_cast<int64_t>(index),
            .block = block,
            .q_at = Place(a_.q, a_.q.At(b, h, i)),
            .mask_at = a_.mask ? Place(a_.mask, a_.MaskRow(b, h, i).data) : 0,
            .list_at = a_.blocks ? Place(a_.blocks, a_.blocks.At(b, h, i / a_.block_q)) : 0,
            .begin = band.begin,
            .end = band.end};
  }

  const Attention& a_;
  const Expected& expected_;
  const int64_t slab_bytes_;
  device::Oracle& device_;
  BlockKeys keys_;
  device::Slab slab_;
  int64_t head_ = -1;
  HeadFacts facts_;
};

}  // namespace

bool CudaOracleTakes(const Attention& a) {
  return FastOraclesTake(a) && !a.alibi_slopes && !a.sinks && !a.indices && !a.caps_bias && !a.k_scales && !a.dout;
}

// The module is never unloaded, since the CUDA runtime in it leaves handlers for the process's exit.
CudaOracle::CudaOracle(const fs::path& module, int ordinal, int64_t slab_bytes) : slab_bytes_(slab_bytes) {
  if (!fs::exists(module)) throw std::runtime_error("this build was made without the CUDA Toolkit");
  void* library = dlopen(module.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* open = library == nullptr ? nullptr : dlsym(library, device::kOpenSymbol);
  if (open == nullptr) throw std::runtime_error(dlerror());
  device_.reset(reinterpret_cast<device::Open>(open)(ordinal));
}

CudaOracle::~CudaOracle() = default;

Expected CudaOracle::Expect(const Attention& a, Allowances allow, bool all_rows) {
  Expected expected{.allow = allow};
  ChooseRows(a, all_rows ? kInfinity : kCudaSampleAbove, expected);
  if (expected.rows.empty() || !CudaOracleTakes(a)) return attnfuzz::Expect(a, allow, {.all_rows = all_rows});
  // Faulting in the pages of a large answer takes about as long as computing it.
  const bool is_large = expected.rows.size() * a.v_dim() > size_t{1} << 18;
  auto allocated = std::async(is_large ? std::launch::async : std::launch::deferred, [&] { expected.Allocate(a); });

  device_->Begin(Describe(a, expected), {BytesOf(a.q), BytesOf(a.k), BytesOf(a.v), BytesOf(a.mask), BytesOf(a.blocks)});
  SlabSender sender(a, expected, slab_bytes_, *device_);
  ForEachBlock(a, expected.rows, device::kRows, [&](const Block& block) { sender.Add(block); });
  sender.Send();
  std::vector<device::RowResult> results(expected.rows.size());
  allocated.get();
  device_->Finish(results.data(), expected[kOut].exact.data(), expected[kOut].budget.data());

  for (size_t r = 0; r < results.size(); ++r) {
    const device::RowResult& result = results[r];
    ExpectedRow& row = expected.rows[r];
    Classify({result.sees_key, result.tame, result.nan_query}, row);
    if (!row.live) continue;
    row.decided = result.decided;
    expected[kLse].exact[r] = result.lse;
    expected[kLse].budget[r] = result.lse_budget;
    row.row_budget = result.row_budget;
    expected.max_score = std::max(expected.max_score, result.max_dot);
  }
  return expected;
}

}  // namespace attnfuzz
