#include "oracles/quantization.h"

#include <cmath>

namespace attnfuzz {
namespace {

// The second answer then costs an eighth of the first, or less, in all but the smallest calls.
constexpr size_t kHeadStep = 8, kMostRowsOfHead = 32;

std::vector<size_t> SampleRows(const Attention& a, const Expected& expected) {
  std::vector<size_t> sample, live;
  const auto head_of = [&](size_t n) {
    return expected.rows[n].batch * a.kv_heads() + a.KvHead(expected.rows[n].head);
  };
  for (size_t n = 0, heads = 0; n < expected.rows.size(); ++n) {
    if (expected.rows[n].live) live.push_back(n);
    if (live.empty() || (n + 1 < expected.rows.size() && head_of(n + 1) == head_of(n))) continue;
    const size_t count = heads++ % kHeadStep == 0 ? std::min(live.size(), kMostRowsOfHead) : 0;
    for (size_t taken = 1; taken <= count; ++taken) sample.push_back(live[taken * live.size() / count - 1]);
    live.clear();
  }
  return sample;
}

}  // namespace

double QuantizationError(const Call& call, const Expected& expected, const OracleOptions& options) {
  if (!call.unquantized.q || !call.unquantized.is_source) return kNan;
  Attention plain = call.attention;
  std::tie(plain.q, plain.k, plain.v) = std::tie(call.unquantized.q, call.unquantized.k, call.unquantized.v);
  plain.q_scales = plain.k_scales = plain.v_scales = {};

  const std::vector<size_t> sample = SampleRows(plain, expected);
  Expected other;
  for (const size_t n : sample)
    other.rows.push_back({expected.rows[n].batch, expected.rows[n].head, expected.rows[n].query});
  other = ExpectRows(plain, std::move(other), options);
  double errors = 0, squares = 0;
  for (size_t n = 0; n < sample.size(); ++n) {
    for (int64_t d = 0; other.rows[n].live && d < plain.v_dim(); ++d) {
      const double want = other[kOut].Exact(n)[d], error = expected[kOut].Exact(sample[n])[d] - want;
      errors += error * error;
      squares += want * want;
    }
  }
  return squares > 0 ? std::sqrt(errors / squares) : kNan;
}

}  // namespace attnfuzz
