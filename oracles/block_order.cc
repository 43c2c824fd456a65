#include "oracles/block_order.h"

#include <algorithm>
#include <bit>

namespace attnfuzz {
namespace {

constexpr int64_t kBlockScores = int64_t{1} << 22;  // A block has fewer rows sooner than keep more scores than this.
constexpr int64_t kLargestGap = 32;                 // In keys.
constexpr int64_t kSparseLists = 32;                // Keys to each one that is listed.

// Whether `row` sees so few of the keys of a block that starts with `first` that it had better start another.
bool LiesApart(const Attention& a, const ExpectedRow& first, const ExpectedRow& row) {
  if (a.blocks && a.block_q >= 8 && (row.head != first.head || row.query / a.block_q != first.query / a.block_q)) {
    return true;
  }
  // Each query has its own list, so a block's rows see ever fewer of its keys.
  if (a.indices && row.query != first.query && a.indices.shape[2] * kSparseLists < a.KvLen(row.batch)) return true;
  return (a.options.window_left >= 0 || a.options.chunk > 0) &&
         a.Band(row.batch, row.query).begin > a.Band(first.batch, first.query).end + kLargestGap;
}

}  // namespace

size_t RowsOfHead(const std::vector<ExpectedRow>& rows, size_t first) {
  size_t past = first;
  while (past < rows.size() && rows[past].batch == rows[first].batch && rows[past].head == rows[first].head) ++past;
  return past - first;
}

void ForEachBlock(const Attention& a, const std::vector<ExpectedRow>& rows, int most_rows,
                  const std::function<void(const Block&)>& visit) {
  const auto heads = static_cast<size_t>(a.q_heads() / a.kv_heads());
  for (size_t first = 0, queries = 0; first < rows.size(); first += heads * queries) {
    Block block{.batch = rows[first].batch, .kv_head = a.KvHead(rows[first].head)};
    queries = RowsOfHead(rows, first);
    int64_t keys = a.KvLen(block.batch);
    if (a.options.window_left >= 0 && a.options.causal != Causal::kNone) keys = std::min(keys, a.options.window_left);
    const auto capacity = static_cast<int>(std::bit_floor(
        static_cast<uint64_t>(std::clamp<int64_t>(kBlockScores / std::max<int64_t>(keys, 1), 1, most_rows))));
    const auto add = [&](size_t row) {
      if (block.count == capacity || (block.count > 0 && LiesApart(a, rows[block.rows[0]], rows[row]))) {
        visit(block);
        block.count = 0;
      }
      block.rows[block.count++] = row;
    };
    if (a.blocks) {  // Each head has its own list.
      for (size_t row = 0; row < heads * queries; ++row) add(first + row);
    } else {  // The heads of one query see the same band.
      for (size_t query = 0; query < queries; ++query) {
        for (size_t head = 0; head < heads; ++head) add(first + head * queries + query);
      }
    }
    visit(block);
  }
}

}  // namespace attnfuzz
