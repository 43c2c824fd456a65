// Where the numbers of a call lie. Once they are made, nothing here changes the right answer.
#pragma once

#include <cstdint>

namespace attnfuzz {

// The values of Form and Layout are those of the C ABI.
enum class Form : int32_t {
  kDense,   // q, k and v [B, H, S, D].
  kPadded,  // The same, with a length per sequence.
  kDecode,  // One query against a cache that may have unused slots.
  kCache,   // The call appends k and v to a cache, then attends to it.
  kPacked,  // Sequences end to end in [tokens, H, D].
  kPaged,   // Packed queries, with k and v in pages behind a block table.
  kSparse,  // Dense, with a list of kept blocks.
};

// Whether the sequences lie end to end, with no batch axis.
constexpr bool IsPacked(Form form) { return form == Form::kPacked || form == Form::kPaged; }

// Whether models train in it.
constexpr bool HasBackward(Form form) { return form != Form::kDecode && form != Form::kCache && form != Form::kPaged; }

// The order of axes in memory. BSH is BSHD with heads and head size merged.
enum class Layout : int32_t { kBHSD, kBSHD, kBSH };

enum class Strides : int32_t {
  kContiguous,
  kTransposed,  // Heads and tokens swapped in memory.
  kPadded,      // 8 unused elements after each row.
  kPaddedOdd,   // 1 unused element after each row.
  kInner,       // An inner stride of 2.
  kFar,         // The outermost axis longer than 1 reaches past element 2^31.
  kFarther,     // Past 2^32.
};

// The axes along which K and V repeat: by stride 0, or by shared pages in the paged form.
enum class Shared : int32_t { kNone, kHeads, kBatch, kBoth };

// The tensors that lie in one buffer.
enum class SharedBuffer : int32_t {
  kNone,
  kKv,    // K and V take turns: token by token, or page by page.
  kQkv,   // Besides, Q is a slice of a projection's rows. K and V are the rest of them if they have as many tokens.
  kSame,  // One tensor is Q, K and V.
};

enum class PageOrder : int32_t { kInOrder, kShuffled, kFar /* Pages that lie past element 2^31. */ };

// What unused cache slots, page tails and padding hold. No case has zeros, which are for a call to compare it with.
enum class Fill : int32_t { kLoud, kNan, kZero };

// The one rule that a call breaks on purpose. The kernel must reject it.
enum class Invalid : int32_t {
  kNone,
  kKvMismatch,    // V and K differ in length.
  kHeads,         // kv_heads does not divide q_heads.
  kPastCapacity,  // A length exceeds the cache.
};

struct Placement {
  Strides strides = Strides::kContiguous;
  int64_t offset = 0;  // Elements between a 64-byte boundary and the first element.
  bool operator==(const Placement&) const = default;
};

struct Storage {
  Form form = Form::kDense;
  Layout layout = Layout::kBHSD;
  Placement q, k, v, out, mask, dout;
  Shared kv_shared = Shared::kNone;
  SharedBuffer shared_buffer = SharedBuffer::kNone;
  bool v_in_k = false;       // Latent attention: V is the first channels of K, in the same memory.
  bool mask_expand = false;  // The mask's broadcast axes have full size and stride 0, not size 1.
  bool dout_expand = false;  // All of `dout` is one element, repeated by stride 0.
  int64_t capacity = 0;      // Key slots per sequence. 0: exactly kv_len.
  int64_t spare_keys = 0;    // Rows at the end of K and V that belong to no sequence.
  int64_t spare_seqlen = 0;  // How much longer than it is the kernel is told that the longest sequence may be.
  int64_t page_size = 16;
  bool freed_pages = false;  // The pages behind every query's window or chunk are gone.
  PageOrder page_order = PageOrder::kInOrder;
  Fill fill = Fill::kLoud;
  Invalid invalid = Invalid::kNone;

  int FarTensors() const {
    int count = 0;
    for (const Placement& placement : {q, k, v, out, mask, dout}) count += placement.strides >= Strides::kFar;
    return count;
  }
  bool SharesHeads() const { return kv_shared == Shared::kHeads || kv_shared == Shared::kBoth; }
  bool SharesBatch() const { return kv_shared >= Shared::kBatch; }
  bool operator==(const Storage&) const = default;
};

}  // namespace attnfuzz
