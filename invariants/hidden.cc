// The bits of a row do not depend on the finite values of keys that it does not see. In each key head, the keys that
// the middle query does not see are changed, and so are the slots that hold no key. Rows that see none of those must
// stay.
#include <algorithm>
#include <cmath>
#include <memory>

#include "invariants/invariant.h"

namespace attnfuzz {
namespace {

// A flag for each row of Q or of K.
class RowFlags {
 public:
  explicit RowFlags(const Tensor& like)
      : heads_(like.shape[1]), tokens_(like.shape[2]), flags_(like.shape[0] * heads_ * tokens_) {}
  uint8_t* Of(int64_t b, int64_t head) { return flags_.data() + (b * heads_ + head) * tokens_; }
  bool Any() const { return std::ranges::count(flags_, 1) > 0; }

 private:
  int64_t heads_, tokens_;
  std::vector<uint8_t> flags_;
};

RowFlags KeysToChange(const Attention& a) {
  RowFlags changed(a.k);
  for (int64_t b = 0; b < a.batch(); ++b) {
    for (int64_t head = 0; head < a.kv_heads() && a.QLen(b) > 0; ++head) {
      const int64_t h = head * (a.q_heads() / a.kv_heads()), middle = (a.QLen(b) - 1) / 2;
      std::fill_n(changed.Of(b, head), a.KvLen(b), 1);
      for (const int64_t j : a.KeysSeen(b, h, middle)) changed.Of(b, head)[j] = 0;
    }
  }
  return changed;
}

// The queries that see a changed key, and the keys that get a gradient from one of those.
struct Reached {
  Reached(const Attention& a, RowFlags changed) : queries(a.q), keys(changed) {
    for (int64_t row = 0; row < a.batch() * a.q_heads(); ++row) {
      const int64_t b = row / a.q_heads(), h = row % a.q_heads();
      const uint8_t* is_changed = changed.Of(b, a.KvHead(h));
      for (int64_t i = 0; i < a.QLen(b); ++i) {
        const std::vector<int64_t> seen = a.KeysSeen(b, h, i);
        if (std::ranges::none_of(seen, [&](int64_t j) { return is_changed[j] != 0; })) continue;
        queries.Of(b, h)[i] = 1;
        for (const int64_t j : seen) keys.Of(b, a.KvHead(h))[j] = 1;
      }
    }
  }

  RowFlags queries, keys;
};

// Another sign and another size. Zero is the one code that every encoding has.
Tensor Changed(const Tensor& tensor, RowFlags& changed, bool is_quantized) {
  if (!tensor) return tensor;
  const Tensor other = tensor.As(tensor.dtype);
  const auto& [batch, heads, tokens, width] = other.shape;
  for (int64_t row = 0; row < batch * heads * tokens; ++row) {
    const int64_t b = row / tokens / heads, h = row / tokens % heads, j = row % tokens;
    for (int64_t d = 0; changed.Of(b, h)[j] != 0 && d < width; ++d)
      Store(other.dtype, other.At(b, h, j, d), is_quantized ? 0 : WithinRange(other.dtype, -3 * other.Get(b, h, j, d)));
  }
  return other;
}

}  // namespace

std::vector<Relative> WithOtherHiddenKeys(const Original& original) {
  const Case& c = original.c;
  const Attention& own = original.call.attention;
  // A key that has a second use cannot be changed for one row alone.
  if (c.storage.kv_shared != Shared::kNone || c.storage.shared_buffer == SharedBuffer::kSame) return {};
  RowFlags changed = KeysToChange(own);
  const bool has_unused_slots = GetField("fill").AppliesTo(c) && c.storage.fill == Fill::kLoud && !c.IsQuantized();
  if (!changed.Any() && !has_unused_slots) return {};

  Relative other = Again(original, "with other values in keys that it does not see");
  Attention& a = other.call.attention;
  for (Tensor* tensor : {&a.k, &a.v, &other.call.unquantized.k, &other.call.unquantized.v})
    *tensor = Changed(*tensor, changed, c.IsQuantized());
  if (has_unused_slots) other.call.storage.fill = Fill::kZero;
  other.outputs.reset(kDsinks);  // It is a sum over all rows.
  other.shares = [reached = std::make_shared<Reached>(own, changed)](const Output& output, const OutputRow& row) {
    return (output.rows == Output::kByKey ? reached->keys : reached->queries).Of(row.batch, row.head)[row.token] == 0;
  };
  return {other};
}

}  // namespace attnfuzz
