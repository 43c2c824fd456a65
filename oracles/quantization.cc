#include "oracles/quantization.h"

#include <cmath>

#include "oracles/block_order.h"

namespace attnfuzz {
namespace {

// The second answer then costs an eighth of the first, or less, in all but the smallest calls.
constexpr size_t kHeadStep = 8, kRowsOfHead = 32;

// Some key heads, and some queries in all their query heads.
std::vector<size_t> SampleRows(const Attention& a, const std::vector<ExpectedRow>& rows) {
  std::vector<size_t> sample;
  for (size_t first = 0, heads = 0; first < rows.size();) {
    const auto group = static_cast<size_t>(a.q_heads() / a.kv_heads());
    const size_t queries = RowsOfHead(rows, first);
    const bool has_live = std::ranges::any_of(std::span(rows).subspan(first, group * queries), &ExpectedRow::live);
    const size_t count = has_live && heads++ % kHeadStep == 0 ? std::clamp<size_t>(kRowsOfHead / group, 1, queries) : 0;
    for (size_t n = 0; n < group * count; ++n)
      sample.push_back(first + n / count * queries + (n % count + 1) * queries / count - 1);
    first += group * queries;
  }
  return sample;
}

}  // namespace

double QuantizationError(const Call& call, const Expected& expected, const OracleOptions& options) {
  if (!call.unquantized.q || !call.unquantized.is_source) return kNan;
  Attention plain = call.attention;
  std::tie(plain.q, plain.k, plain.v) = std::tie(call.unquantized.q, call.unquantized.k, call.unquantized.v);
  plain.q_scales = plain.k_scales = plain.v_scales = {};

  const std::vector<size_t> sample = SampleRows(plain, expected.rows);
  Expected other;
  for (const size_t n : sample)
    other.rows.push_back({expected.rows[n].batch, expected.rows[n].head, expected.rows[n].query});
  other = ExpectRows(plain, std::move(other), options);
  double errors = 0, squares = 0;
  for (size_t n = 0; n < sample.size(); ++n) {
    for (int64_t d = 0; other.rows[n].live && expected.rows[sample[n]].live && d < plain.v_dim(); ++d) {
      const double want = other[kOut].Exact(n)[d], error = expected[kOut].Exact(sample[n])[d] - want;
      errors += error * error;
      squares += want * want;
    }
  }
  return squares > 0 ? std::sqrt(errors / squares) : kNan;
}

}  // namespace attnfuzz
