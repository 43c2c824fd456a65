#include "kernels/zoo/memory.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/zoo/loops.h"
#include "kernels/zoo/quantized.h"

namespace attnfuzz::kernel::zoo {
namespace {

using enum Fault;

constexpr int kTf32Bits = 10;

bool UsesTf32(const Job& job) { return job.Rounds(kTf32) && job.dtype == ATTNFUZZ_F32; }

// `offset` counts elements. Null if the row is not inside the tensor's `bytes`.
char* RowInside(const View& view, int64_t bytes, int64_t offset) {
  const int64_t end = offset + (view.size.channel - 1) * view.stride.channel + 1;
  return offset < 0 || end * view.element_bytes > bytes ? nullptr : view.data + offset * view.element_bytes;
}

int64_t OffsetOf(const Job& job, const View& view, int64_t b, int64_t kv_head, int64_t j) {
  const int64_t head = kv_head * view.stride.head;
  if (job.block_table == nullptr) {
    return b * view.stride.batch + head + (job.kv_starts != nullptr ? job.kv_starts[b] + j : j) * view.stride.token;
  }
  const int32_t* table = job.block_table + b * job.pages_per_sequence;
  const int64_t size = view.size.token;
  int64_t page = table[j / size];
  if (job.Has(kPagesAssumedConsecutive)) {
    const int64_t first = j / kKeyTile * kKeyTile / size;
    page = table[first] + j / size - first;
  }
  int64_t start = page * view.stride.batch;
  if (job.Has(kPageOffsetInt32)) start = static_cast<int32_t>(start);
  return start + head + j % size * view.stride.token;
}

int64_t KeyOffset(const Job& job, int64_t b, int64_t kv_head, int64_t j) {
  if (job.Has(kKeyIndexInt16)) j &= INT16_MAX;
  int64_t offset = OffsetOf(job, job.k, b, kv_head, j);
  if (job.Has(kKeyOffsetInt32)) offset = static_cast<int32_t>(offset);
  if (job.Has(kAlignedKeyLoads) && job.k.element_bytes == 2 && job.k.stride.channel == 1) {
    if (job.head_dim % 8 == 0 && reinterpret_cast<uintptr_t>(job.k.data) % 16 == 0) offset -= offset % 8;
  }
  return offset;
}

int64_t ValueOffset(const Job& job, int64_t b, int64_t kv_head, int64_t j) {
  if (job.Has(kValueRingWraps)) j %= kChunk;
  const int64_t offset = OffsetOf(job, job.v, b, kv_head, j);
  return job.Has(kValueOffsetUint32) ? static_cast<uint32_t>(offset) : offset;
}

int64_t AppendSlot(const Job& job, int64_t b, int64_t i) {
  constexpr int64_t kBlock = 32;
  const int64_t start = job.KvLen(job.Has(kAppendAtFirstStart) ? 0 : b) - job.QLen(b);
  if (job.Has(kAppendWrapsInBlock) && start % kBlock != 0) {
    if (job.QLen(b) <= 8) return start - start % kBlock + (start + i) % kBlock;
  }
  return start + i;
}

}  // namespace

int64_t BytesOf(const View& view) {
  const auto &size = view.size, &stride = view.stride;
  if (size.batch * size.head * size.token * size.channel == 0) return 0;
  return view.element_bytes * (1 + (size.batch - 1) * stride.batch + (size.head - 1) * stride.head +
                               (size.token - 1) * stride.token + (size.channel - 1) * stride.channel);
}

void Append(const Job& job) {
  for (int64_t b = 0; job.new_k && b < job.batch; ++b) {
    for (int64_t h = 0; h < job.kv_heads; ++h) {
      for (int64_t i = 0; i < job.QLen(b); ++i) {
        const int64_t slot = AppendSlot(job, b, i);
        job.k_coding ? AppendCodes(job, b, h, i, slot) : Put(job, b, h, i, slot);
      }
    }
  }
}

int64_t KvHeadOf(const Job& job, int64_t head) {
  if (job.Has(kHeadsInterleaved)) return head % job.kv_heads;
  int64_t group = job.Group();
  if (job.Has(kGroupByShift)) group = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(group)));
  return std::min(head / group, job.kv_heads - 1);
}

void Staged::Load(const Job& job, int64_t b, int64_t kv_head) {
  count_ = job.KvLen(b);
  head_dim_ = job.head_dim;
  v_dim_ = job.v_dim;
  if (job.Has(kValueTailLoaded) && job.block_table != nullptr) {
    if (job.v.size.token % 8 == 0) count_ = (count_ + 7) / 8 * 8;
  }
  k_.resize((count_ + kKeyTile - 1) / kKeyTile * kKeyTile * std::max<int64_t>(head_dim_, 1));
  v_.resize(count_ * v_dim_);
  Fill(k_.data(), std::ssize(k_), 0);
  Fill(v_.data(), std::ssize(v_), 0);
  const bool skips_freed = job.block_table != nullptr && !job.Has(kFreedPagesLoaded);
  for (int64_t j = skips_freed ? job.Visible(b, 0).begin : 0; j < count_; ++j) {
    char* key = RowInside(job.k, job.k_bytes, KeyOffset(job, b, kv_head, j));
    char* value = RowInside(job.v, job.v_bytes, ValueOffset(job, b, kv_head, j));
    if (!job.k_coding) {
      if (key != nullptr) Gather(job.k, key, {0, head_dim_}, k_.data() + KeyStart(j), kKeyTile);
      if (value != nullptr) Gather(job.v, value, {0, v_dim_}, v_.data() + j * v_dim_);
      continue;
    }
    if (value != nullptr) DecodeKey(job, true, value, b, kv_head, j, v_.data() + j * v_dim_);
    if (key == nullptr) continue;
    row_.resize(head_dim_);
    DecodeKey(job, false, key, b, kv_head, j, row_.data());
    Spread(row_.data(), head_dim_, k_.data() + KeyStart(j), kKeyTile);
  }
  if (UsesTf32(job)) {
    Truncate(k_.data(), std::ssize(k_), kTf32Bits);
    Truncate(v_.data(), std::ssize(v_), kTf32Bits);
  }
}

float LoadQuery(const Job& job, int64_t b, int64_t head, int64_t i, float* query) {
  const int64_t dim = job.head_dim;
  char* row = job.QueryRow(job.q, b, head, i);
  const auto load = [&] { job.q_coding ? DecodeQuery(job, b, head, i, query) : Gather(job.q, row, {0, dim}, query); };
  load();
  if (job.Rounds(kInt8Q) && job.k_coding) RoundToInt8(query, dim);
  if (UsesTf32(job)) Truncate(query, dim, kTf32Bits);
  if (job.Has(kHeadDimTailDropped) && dim > 32) {
    if (dim % 8 != 0) Fill(query + dim - dim % 8, dim % 8, 0);
  }
  if (job.Has(kLatentSkipsRope) && job.v_in_k) {
    if (job.Group() >= 8) Fill(query + job.v_dim, dim - job.v_dim, 0);
  }
  if (job.Has(kScalesQInPlace) && job.q.dtype == ATTNFUZZ_F32) {
    if (job.options.form == ATTNFUZZ_DECODE) {
      Scale(query, dim, job.scale);
      Scatter(job.q, row, query);
      return 1;
    }
  }
  if (job.Rounds(kPrescale)) {
    Scale(query, dim, job.scale);
    if (Round(query, dim, job.dtype)) return 1;
    load();  // No allowance excuses overflow.
  }
  return job.scale;
}

void StoreResult(const Job& job, int64_t b, int64_t head, int64_t i, float* out, float lse) {
  char* row = job.QueryRow(job.out, b, head, i);
  if (job.Has(kFlushesSubnormals) && job.dtype == ATTNFUZZ_F16) ReplaceMagnitudes(out, job.v_dim, 0, 0x1.ffcp-15F, 0);
  Scatter(job.out, row, out);
  if (job.Has(kStoreTailOverruns) && job.out.stride.channel == 1 && job.v_dim > 4) {
    if (job.v_dim % 4 == 3) std::memset(row + job.v_dim * job.out.element_bytes, 0, job.out.element_bytes);
  }
  if (job.Rounds(kLowLse)) Round(&lse, 1, job.dtype);
  Scatter(job.lse, job.QueryRow(job.lse, b, head, i), &lse);
}

}  // namespace attnfuzz::kernel::zoo
