#include "kernels/zoo/visibility.h"

#include <algorithm>

#include "kernels/zoo/loops.h"

namespace attnfuzz::kernel::zoo {
namespace {

using enum Fault;

// Sets the bias of the keys of `hidden` that lie in the tile `keys`.
void Hide(Range hidden, Range keys, float* bias) {
  const int64_t begin = std::max(hidden.begin, keys.begin), end = std::min(hidden.end, keys.end);
  if (begin < end) Fill(bias + (begin - keys.begin), end - begin, -kInfinity);
}

}  // namespace

void Sight::Aim(const Job& job, int64_t b, int64_t head, int64_t i) {
  query_ = i;
  length_ = job.KvLen(b);
  int64_t shift = 0;
  if (job.Has(kOffsetFromLongest) && job.options.causal == ATTNFUZZ_BOTTOM_RIGHT) {
    shift = job.options.max_kv_len - job.options.max_q_len - (length_ - job.QLen(b));
  }
  band_ = job.Visible(b, i + shift);
  position_ = job.Position(b, i);
  if (job.Has(kChunkIgnoresPrefix) && job.chunk > 0 && job.IsCausal()) {
    if (job.QLen(b) > 1) band_.begin = std::clamp(position_ - i % job.chunk, band_.begin, band_.end);
  }
  if (job.mask) {
    mask_row_ = job.mask.Row(b, head, i);
    if (job.Has(kMaskFlatIndex) && job.mask.size.batch > 1) {
      if (job.mask.size.head == 1) mask_row_ = job.mask.Row((b * job.heads + head) % job.batch, 0, i);
    }
    if (job.Has(kMaskRowsByOwnLength) && job.kv_starts != nullptr) {
      const bool has_rows = job.mask.stride.channel != 0 && job.mask.stride.token == job.mask.size.channel;
      if (has_rows) mask_row_ = job.mask.Row(b, head, 0) + i * length_ * job.mask.element_bytes;
    }
  }
  if (job.blocks) ReadBlocks(job, b, head);
  if (job.indices) ReadList(job, b);
  if (job.slopes) ReadSlope(job, b, head);
}

void Sight::ReadSlope(const Job& job, int64_t b, int64_t head) {
  if (job.Has(kSlopeOfKeyHead)) head -= head % job.Group();
  slope_ = job.Slope(job.Has(kSlopesOfFirstSequence) ? 0 : b, head);
  by_position_ = job.Rounds(kAlibiByPosition) && job.IsCausal();
}

void Sight::ReadList(const Job& job, int64_t b) {
  int64_t count = job.indices.size.channel;
  if (job.Has(kListTailDropped) && count > kKeyTile) count -= count % kKeyTile;
  listed_.resize(length_);
  Fill(listed_.data(), length_, -kInfinity);
  ShowListed(job.KeyList(b, query_), count, length_, listed_.data());
  if (job.Has(kListPaddingWraps) && length_ > 0) {
    if (job.KeyList(b, query_)[count - 1] < 0) listed_.back() = 0;
  }
}

void Sight::ReadBlocks(const Job& job, int64_t b, int64_t head) {
  const uint16_t* list = job.KeptBlocks(b, job.Has(kBlocksOfHeadZero) ? 0 : head, query_);
  const int64_t count = job.blocks.size.channel, size = job.options.block_k;
  kept_.assign(count, 0);
  for (int64_t n = 0; n < count; ++n) {
    if (list[n] < count) kept_[list[n]] = 1;
  }
  if (job.Has(kEmptyListKeepsFirst) && count > 0) {
    if (list[0] == ATTNFUZZ_NO_BLOCK) kept_[0] = 1;
  }
  if (job.Has(kPartialBlockDropped) && length_ > size) {
    if (length_ % size != 0) kept_[length_ / size] = 0;
  }
}

void Sight::ReadMask(const Job& job, Range keys, float* bias) const {
  const int64_t count = keys.end - keys.begin;
  Gather(job.mask, mask_row_, keys, bias);
  if (job.mask.dtype == ATTNFUZZ_BOOL) {
    if (job.Has(kMaskInverted)) Select(bias, count, 0, -kInfinity, 0);
    if (job.Has(kBoolMaskFinite)) Select(bias, count, 0, 0, -65504);
  } else {
    if (job.Has(kBiasAsBool)) ReplaceMagnitudes(bias, count, 0, 1000, 0);
    if (job.Has(kMaskRoundedToT)) Round(bias, count, job.dtype);
  }
  if (job.Has(kDraftInLastTile) && job.block_table != nullptr) {
    if (keys.end < length_) Fill(bias, count, 0);
  }
  if (job.Has(kMaskTileByEnds) && count == kKeyTile) {
    if (bias[0] == -kInfinity && bias[count - 1] == -kInfinity) Fill(bias, count, -kInfinity);
  }
}

void Sight::HideOutsideBand(const Job& job, Range keys, float* bias) const {
  Hide({0, band_.begin}, keys, bias);
  Hide({length_, keys.end}, keys, bias);
  if (band_.end >= keys.end) return;
  if (job.Has(kDiagonalTileUnmasked) && job.IsCausal() && keys.end - keys.begin == kKeyTile) {
    if (query_ % kQueryTile == 0 && band_.end + 1 == keys.end) return;
  }
  if (job.Has(kCausalFinite) && job.IsCausal() && Peak(bias, band_.end - keys.begin) > -kInfinity) {
    return AddConstant(bias + (band_.end - keys.begin), keys.end - band_.end, -5e4F);
  }
  Hide({band_.end, keys.end}, keys, bias);
}

bool Sight::Bias(const Job& job, Range keys, float* bias) const {
  if (std::max(keys.begin, band_.begin) >= std::min(keys.end, band_.end)) return false;
  const int64_t count = keys.end - keys.begin, size = job.options.block_k;
  job.mask ? ReadMask(job, keys, bias) : Fill(bias, count, 0);
  if (job.blocks) {
    for (int64_t block = keys.begin / size; block * size < keys.end; ++block) {
      if (kept_[block] == 0) Hide({block * size, (block + 1) * size}, keys, bias);
    }
  }
  if (job.indices) AddBias(bias, std::min(keys.end, length_) - keys.begin, listed_.data() + keys.begin);
  if (job.slopes)
    AddDistances(bias, count, keys.begin - (by_position_ ? 0 : position_), by_position_ ? slope_ : -slope_);
  HideOutsideBand(job, keys, bias);
  if (job.Has(kChunkSkipsFirstKey) && keys.begin > 0) {
    if (keys.begin % kChunk == 0) bias[0] = -kInfinity;
  }
  return Peak(bias, count) > -kInfinity;
}

}  // namespace attnfuzz::kernel::zoo
