#include "kernels/zoo/quantized.h"

#include "kernels/common/codes.h"
#include "kernels/zoo/loops.h"

namespace attnfuzz::kernel::zoo {
namespace {

using enum Fault;

bool IsFp8(int32_t encoding) { return encoding == ATTNFUZZ_KV_E4M3 || encoding == ATTNFUZZ_KV_E5M2; }

const char* ScalesOf(const Job& job, bool of_v, int64_t b, int64_t kv_head, int64_t j) {
  const Coding& coding = of_v ? job.v_coding : job.k_coding;
  j = std::min(j, job.KvLen(b) - 1);  // Another fault may load more keys than there are.
  if (!coding.by_row) {
    if (job.Has(kValueScaleOfFirstHead) && of_v) kv_head = 0;
    if (job.Has(kKeyScaleOfFirstSequence) && !of_v && job.q_starts != nullptr) b = 0;
  } else if (job.Has(kScalesInPageOrder) && of_v && job.block_table != nullptr && coding.encoding <= ATTNFUZZ_KV_I8) {
    const int64_t size = coding.scales.size.token, page = job.block_table[b * job.pages_per_sequence] + j / size;
    return coding.scales.Row(std::min(page, coding.scales.size.batch - 1), kv_head, j % size);
  }
  return job.KeyScales(coding, b, kv_head, j);
}

float ScaleOf(const Job& job, bool of_v, Bytes row, const char* scales, int64_t block) {
  const Coding& coding = of_v ? job.v_coding : job.k_coding;
  if (job.Has(kBlockScaleOf32) && !of_v && coding.encoding == ATTNFUZZ_KV_NVFP4) block -= block % 2;
  if (job.Has(kSplitPathSkipsScale) && of_v && !coding.by_row) {
    if (job.options.max_q_len == 1 && job.options.max_kv_len > 256) return 1;
  }
  float scale = BlockScale(coding.encoding, row, scales, block);
  if (job.Has(kScaleRoundedToT) && !of_v && coding.encoding <= ATTNFUZZ_KV_I8) Round(&scale, 1, job.dtype);
  return scale * GlobalScale(job.Has(kGlobalScaleOfKeys) ? job.k_coding : coding);
}

void MisreadCodes(const Job& job, bool of_v, float* codes, int64_t count) {
  const int32_t encoding = job.k_coding.encoding;
  if (job.Has(kNibblesSwapped) && !of_v && encoding >= ATTNFUZZ_KV_NVFP4) {
    for (int64_t c = 0; c < count; c += 2) std::swap(codes[c], codes[c + 1]);
  }
  if (job.Has(kNibblesAdjacent) && of_v && encoding == ATTNFUZZ_KV_Q4_0) {
    std::array<float, 32> right;
    std::copy_n(codes, right.size(), right.begin());
    for (size_t c = 0; c < right.size(); ++c) codes[c] = right[c / 2 + c % 2 * 16];
  }
  if (job.Has(kSubnormalCodesFlushed) && IsFp8(encoding))
    ReplaceMagnitudes(codes, count, 0, encoding == ATTNFUZZ_KV_E4M3 ? 0x1.fp-7F : 0x1.fp-15F, 0);
  if (job.Has(kLowestCodeTurnsSign) && !of_v && encoding == ATTNFUZZ_KV_I8)
    std::replace(codes, codes + count, -128, 128);
  if (job.Has(kTopCodesClamped) && of_v && encoding == ATTNFUZZ_KV_E4M3) ReplaceMagnitudes(codes, count, 240, 448, 240);
}

}  // namespace

void DecodeKey(const Job& job, bool of_v, char* row, int64_t b, int64_t kv_head, int64_t j, float* to) {
  const int32_t encoding = job.k_coding.encoding;
  const int64_t channels = of_v ? job.v_dim : job.head_dim;
  const Bytes bytes = {row, (of_v ? job.v : job.k).stride.channel};
  const Blocks blocks = BlocksOf(encoding, channels);
  const char* scales = ScalesOf(job, of_v, b, kv_head, j);
  for (int64_t n = 0; n * blocks.channels < channels; ++n) {
    float* codes = to + n * blocks.channels;
    BlockCodes(encoding, bytes.From(n * blocks.bytes), blocks.channels, codes);
    MisreadCodes(job, of_v, codes, blocks.channels);
    Scale(codes, blocks.channels, ScaleOf(job, of_v, bytes, scales, n));
  }
  if (job.Rounds(kDequant)) Round(to, channels, job.dtype);
}

void DecodeQuery(const Job& job, int64_t b, int64_t head, int64_t i, float* to) {
  const Coding& coding = job.q_coding;
  const bool interleaves = job.Has(kQueryScaleInterleaved) && !coding.by_row;
  const char* scales = interleaves ? coding.scales.Row(b, head % job.kv_heads, 0) : job.QueryScales(b, head, i);
  const Bytes row = {job.QueryRow(job.q, b, head, i), job.q.stride.channel};
  BlockCodes(coding.encoding, row, job.head_dim, to);
  Scale(to, job.head_dim, BlockScale(coding.encoding, row, scales, 0));
  if (job.Rounds(kDequant)) Round(to, job.head_dim, job.dtype);
}

void AppendCodes(const Job& job, int64_t b, int64_t kv_head, int64_t i, int64_t slot) {
  const int32_t encoding = job.k_coding.encoding;
  Rounder rounder{.truncates = job.Has(kAppendTruncates), .power_of_two = job.Rounds(kScalesArePowers)};
  if (job.Has(kAppendClampsAt240) && encoding == ATTNFUZZ_KV_E4M3) rounder.ceiling = 240;
  if (job.Has(kAppendOverflows) && IsFp8(encoding)) rounder.saturates = false;
  float* kept = nullptr;
  if (job.Has(kAppendKeepsLastScale) && job.v_coding.by_row && encoding <= ATTNFUZZ_KV_I8 && !job.v_in_k) {
    if (i > 0 && i + 1 == job.QLen(b)) kept = reinterpret_cast<float*>(job.KeyScales(job.v_coding, b, kv_head, slot));
  }
  const float before = kept != nullptr ? *kept : 0;
  Put(job, b, kv_head, i, slot, rounder);
  if (kept != nullptr) *kept = before;
}

}  // namespace attnfuzz::kernel::zoo
