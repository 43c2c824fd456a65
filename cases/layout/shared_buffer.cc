#include "cases/layout/shared_buffer.h"

#include "cases/layout/planes.h"

namespace attnfuzz {

std::optional<BufferPart> PartOf(const Frame& frame, const Frame::SlotLayout& slot) {
  const Attention& a = frame.call().attention;
  const Storage& storage = frame.call().storage;
  if (storage.shared_buffer == SharedBuffer::kNone) return std::nullopt;
  const bool is_cache = slot.name.ends_with("_cache"), projects = storage.shared_buffer == SharedBuffer::kQkv;
  const int64_t rows = a.kv_heads() * (is_cache && storage.form == Form::kPaged ? storage.page_size : 1);
  const auto width = [&](int64_t channels) { return slot.dtype == a.dtype() ? channels : StoredWidth(a, channels); };
  const int64_t q = a.q_heads() * a.head_dim(), k = rows * width(a.head_dim()), v = rows * width(a.v_dim());
  if (slot.name == "q" && projects) return BufferPart{.pitch = q + k + v};
  if (slot.name != "k" && slot.name != "v" && !is_cache) return std::nullopt;

  const Slot* queries = frame.Find("q");
  if (storage.shared_buffer == SharedBuffer::kSame) return BufferPart{queries};
  const int64_t start = slot.name.starts_with('v') ? k : 0, tokens = IsPacked(storage.form) ? 0 : 2;
  if (projects && !is_cache && slot.shape[tokens] == queries->tensor.shape[tokens])
    return BufferPart{queries, q + k + v, q + start};
  return BufferPart{frame.Find(is_cache ? "k_cache" : "k"), k + v, start};
}

}  // namespace attnfuzz
