#include "cases/recipe/footprint.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/errors.h"
#include "base/limits.h"
#include "base/machine.h"
#include "cases/recipe/case_text.h"

namespace attnfuzz {
namespace {

constexpr double kMemoryPageBytes = 4096, kCallBytes = 1024, kBytesPerCode = 17.0 / 16;
// The oracle's bookkeeping for a row and for a key, and the multiply-adds past which it samples rows.
constexpr double kRowBytes = 64, kKeyBytes = 24, kSampleWork = 0x1p32, kWorkPerKey = 64;

double Real(int64_t size) { return static_cast<double>(std::max<int64_t>(size, 1)); }
double Rows(const Case& c, int64_t q_len) { return Real(c.batch) * Real(c.q_heads) * Real(q_len); }
double Keys(const Case& c, int64_t slots) { return Real(c.batch) * Real(c.kv_heads) * Real(slots); }

int64_t Slots(const Case& c) {
  return std::max(
      {c.kv_len + c.storage.spare_keys, c.storage.capacity, c.storage.form == Form::kPaged ? c.storage.page_size : 0});
}

double MaskElements(const Case& c, int64_t q_len) {
  double elements = c.mask == MaskKind::kNone ? 0 : 1;
  const int64_t axes[] = {c.batch, c.q_heads, q_len, c.kv_len};
  for (int axis = 0; axis < 4; ++axis) elements *= ((c.mask_broadcast >> axis) & 1) != 0 ? 1 : Real(axes[axis]);
  return elements;
}

double Blocks(const Case& c) {
  if (c.storage.form != Form::kSparse) return 0;
  return Rows(c, 1) * std::ceil(Real(c.q_len) / Real(c.block_q)) * std::ceil(Real(c.kv_len) / Real(c.block_k));
}

double ListedKeys(const Case& c, int64_t q_len) {
  return c.indices == KeyLists::kNone ? 0 : Real(c.batch) * Real(q_len) * Real(c.top_k);
}

double LargestTensor(const Case& c) {
  const int64_t q_len = std::max(c.q_len, c.steps.empty() ? 0 : std::ranges::max(c.steps));
  const double width = Real(std::max(c.head_dim, c.VDim()));
  return std::max(
      {Rows(c, q_len) * width, Keys(c, Slots(c)) * width, MaskElements(c, q_len), Blocks(c), ListedKeys(c, q_len)});
}

double AllScores(const Case& c) {
  double scores = Rows(c, c.q_len) * Real(c.kv_len);
  for (const int64_t tokens : c.steps) scores += Rows(c, tokens) * Real(c.kv_len);
  for (const Case& earlier : c.before) scores += AllScores(earlier);
  return scores;
}

// Q, the mask, the lists and the output of a call with that many queries.
double QueryBytes(const Case& c, int64_t q_len) {
  const double size = Real(SizeOf(c.dtype));
  const double mask_size = c.mask == MaskKind::kBool ? 1 : c.mask_dtype == MaskType::kSame ? size : 2;
  return Rows(c, q_len) * (Real(c.head_dim + c.VDim()) * size + 4) + MaskElements(c, q_len) * mask_size +
         2 * Blocks(c) + 4 * ListedKeys(c, q_len);
}

double AnswerBytes(const Case& c, int64_t q_len, Answered answered) {
  const double sample = kSampleWork / Real(c.kv_len) / (Real(c.head_dim + c.VDim()) + kWorkPerKey);
  const double rows = answered == Answered::kSample ? std::min(Rows(c, q_len), sample) : Rows(c, q_len);
  return rows * (kRowBytes + 2 * sizeof(double) * Real(c.VDim()) * (answered == Answered::kExported ? 2 : 1));
}

// The gradients in the frame, read from it and in the answer, and the oracle's sums for one key head.
double BackwardBytes(const Case& c) {
  constexpr double kAnswerBytes = 12, kSumBytes = 24, kSumPadding = 32, kBytesPerRow = 256;
  const double width = Real(c.head_dim + c.VDim()), rows = Rows(c, c.q_len);
  return (rows + Keys(c, Slots(c))) * width * (2 * Real(SizeOf(c.dtype)) + kAnswerBytes) + rows * kBytesPerRow +
         Real(c.kv_len) * (width + kSumPadding) * kSumBytes;
}

// A far tensor touches a page of memory for each slice of its outermost axis, which holds the tokens if it is packed.
double FarBytes(const Case& c) {
  const Storage& storage = c.storage;
  const auto slices = [&](const Placement& placement, int64_t heads, int64_t tokens) {
    if (placement.strides < Strides::kFar) return 0.0;
    if (storage.form == Form::kPacked && c.q_lens.empty() && c.kv_lens.empty()) return Real(c.batch) * Real(tokens);
    const bool heads_next = storage.layout == Layout::kBHSD && heads > 1;
    return Real(c.batch > 1 ? c.batch : heads_next ? heads : tokens);
  };
  const int64_t slots = storage.form == Form::kPaged ? c.kv_len / std::max<int64_t>(storage.page_size, 1) : Slots(c);
  const auto touched = [](double count) { return std::min(count * kMemoryPageBytes, 0x1p32); };
  return touched(slices(storage.q, c.q_heads, c.q_len)) + touched(slices(storage.out, c.q_heads, c.q_len)) +
         touched(slices(storage.k, c.kv_heads, slots)) + touched(slices(storage.v, c.kv_heads, slots));
}

std::optional<std::string> Excess(const Case& c) {
  if (const double elements = LargestTensor(c); elements > limits::kElements)
    return fmt::format("a tensor has {:.3g} elements, and the limit is 2^{}", elements, std::log2(limits::kElements));
  if (const double scores = AllScores(c); scores > limits::kScores)
    return fmt::format("it has {:.3g} scores, and the limit is 2^{}", scores, std::log2(limits::kScores));
  if (const double bytes = Footprint(c); bytes > limits::kFootprint)
    return fmt::format("it takes {} in all, and the limit is {}", BytesText(bytes), BytesText(limits::kFootprint));
  return std::nullopt;
}

}  // namespace

double MaskElements(const Case& c) { return MaskElements(c, c.q_len); }

double Footprint(const Case& c, Answered answered) {
  // Codes come with the values that they were made from, and are copied once to be packed or appended to.
  const double width = Real(c.head_dim + c.VDim()), wide_bytes = width * Real(SizeOf(c.dtype));
  const double key_bytes = c.IsQuantized() ? width * kBytesPerCode + 2 * sizeof(float) : wide_bytes;
  double bytes = Keys(c, c.kv_len) * (c.IsQuantized() ? wide_bytes + 2 * key_bytes : key_bytes) +
                 Real(c.kv_len) * kKeyBytes + QueryBytes(c, c.q_len) + AnswerBytes(c, c.q_len, answered);
  if (c.backward) bytes += BackwardBytes(c);
  if (answered == Answered::kExported) return bytes;

  // The frame holds a second copy, but not the padding of packed sequences, nor the repeats of shared keys.
  const bool packed = IsPacked(c.storage.form);
  if (!packed || c.q_lens.empty()) bytes += QueryBytes(c, c.q_len);
  if ((!packed || c.kv_lens.empty()) && c.storage.kv_shared == Shared::kNone) bytes += Keys(c, Slots(c)) * key_bytes;
  bytes += FarBytes(c);

  // Every step is held at once, each with its own params. The calls of `before` are held one at a time.
  double call_bytes = kCallBytes, earlier_bytes = 0;
  for (const auto& [name, value] : c.params) call_bytes += static_cast<double>(name.size() + value.size());
  for (const int64_t tokens : c.steps) bytes += call_bytes + QueryBytes(c, tokens) + AnswerBytes(c, tokens, answered);
  for (const Case& earlier : c.before) earlier_bytes = std::max(earlier_bytes, Footprint(earlier));
  return std::max(bytes, earlier_bytes);
}

void CheckLimits(const Case& c) {
  if (const auto excess = Excess(c)) throw InputError("the case is too large: " + *excess);
}

bool IsRunnable(const Case& c) { return !Excess(c) && Footprint(c) <= UsableMemory().bytes; }

void CheckMemory(const Case& c, Answered answered) {
  if (const double bytes = Footprint(c, answered); bytes > UsableMemory().bytes)
    CheckMemory(fmt::format("the case ({})", Describe(c)), bytes);
}

}  // namespace attnfuzz
