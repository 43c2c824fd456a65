// K and V in pages [pages, page_size, Hkv, D] behind a block table.
#include <algorithm>
#include <limits>
#include <memory>
#include <numeric>

#include "base/random.h"
#include "cases/layout/forms.h"

namespace attnfuzz {
namespace {

struct Pages {
  int64_t per_sequence = 0;
  std::vector<int64_t> table;  // [B, per_sequence]. The spare page stands for one that is freed or not needed.
  std::vector<int64_t> used;   // Rising, the spare page included.
  int64_t spare = 0;
};

int64_t FreedPages(const Call& call, int64_t b) {
  return call.storage.freed_pages ? call.attention.Reach(b).begin / call.storage.page_size : 0;
}

Pages AssignPages(const Call& call) {
  const Attention& a = call.attention;
  const int64_t size = call.storage.page_size;
  Pages pages{.per_sequence = std::max<int64_t>((a.k.shape[2] + size - 1) / size, 1)};
  pages.table.assign(a.batch() * pages.per_sequence, -1);
  std::vector<int64_t> shared(pages.per_sequence, -1);  // Full pages that every sequence long enough can use.
  int64_t count = 0;
  for (int64_t b = 0; b < a.batch(); ++b) {
    for (int64_t n = FreedPages(call, b); n * size < a.KvLen(b); ++n) {
      const bool shares = call.storage.kv_shared == Shared::kBatch && (n + 1) * size <= a.KvLen(b);
      if (shares && shared[n] < 0) shared[n] = count++;
      pages.table[b * pages.per_sequence + n] = shares ? shared[n] : count++;
    }
  }

  pages.used.resize(count + 1);
  std::iota(pages.used.begin(), pages.used.end(), 0);
  if (call.storage.page_order == PageOrder::kFar) {
    const int64_t width = StoredWidth(a, std::max(a.head_dim(), a.v_dim()));
    const int64_t elements = std::max<int64_t>(size * a.kv_heads() * width, 1);
    const int64_t first = std::min((int64_t{1} << 31) / elements + 1, std::numeric_limits<int32_t>::max() - count - 1);
    for (int64_t& page : pages.used) page += first;
  }
  std::vector<int64_t> place = pages.used;
  if (call.storage.page_order == PageOrder::kShuffled) {
    // Sattolo's shuffle leaves no page in its place. It depends on the count alone.
    Random random(count);
    for (int64_t n = count; n > 0; --n) std::swap(place[n], place[random.Between(0, n - 1)]);
  }
  pages.spare = place.back();
  for (int64_t& entry : pages.table) entry = entry < 0 ? pages.spare : place[entry];
  return pages;
}

void AddPool(Frame& frame, const Plane& plane, const std::shared_ptr<const Pages>& pages) {
  const Call& call = frame.call();
  const Tensor& source = plane.values;
  const int64_t size = call.storage.page_size;
  Frame::SlotLayout slot{plane.CacheName(),
                         source.dtype,
                         {pages->used.back() + 1, size, source.shape[1], source.shape[3]},
                         {},
                         plane.placement};
  if (call.storage.page_order == PageOrder::kFar) {
    slot.used = pages->used;
    if (plane.placement.strides >= Strides::kFar) slot.placement.strides = Strides::kContiguous;
  }
  frame.Add(slot, [&call, source, unused = plane.unused, pages, size](const Tensor& pool) {
    FillUnused(pool.Slice(0, pages->spare, 1), unused);
    for (int64_t b = 0; b < source.shape[0]; ++b) {
      for (int64_t first = FreedPages(call, b) * size; first < call.attention.KvLen(b); first += size) {
        const Tensor keys = source.Slice(0, b, 1).Slice(2, first, std::min(size, call.attention.KvLen(b) - first));
        const Tensor page = pool.Slice(0, pages->table[b * pages->per_sequence + first / size], 1).Transposed(1, 2);
        CopySequences(keys, {}, page, unused);
      }
    }
  });
}

}  // namespace

void PlanPaged(Frame& frame) {
  const Call& call = frame.call();
  const auto pages = std::make_shared<const Pages>(AssignPages(call));
  AddPackedQueries(frame);
  for (const Plane& plane : KeyPlanes(call)) AddPool(frame, plane, pages);
  AddIndices(frame, "block_table", pages->table, {call.attention.batch(), pages->per_sequence});
}

}  // namespace attnfuzz
