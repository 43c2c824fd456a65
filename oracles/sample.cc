#include "oracles/sample.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/random.h"
#include "oracles/rows.h"

namespace attnfuzz {
namespace {

constexpr int64_t kFewestQueries = 4;         // The first, the last, and both sides of one tile edge.
constexpr double kLargestGradient = 0x1p120;  // No budget is given beyond it.

// With a block list, the middle query of each block stands for the others.
double VisibleKeys(const Attention& a) {
  const int64_t step = a.blocks ? a.block_q : 1, lists = a.blocks ? a.q_heads() : 1;
  std::vector<KeyRange> ranges;
  double keys = 0;
  for (int64_t b = 0; b < a.batch(); ++b) {
    for (int64_t h = 0; h < lists; ++h) {
      for (int64_t i = 0; i < a.QLen(b); i += step) {
        const int64_t queries = std::min(step, a.QLen(b) - i);
        if (a.indices) {
          const KeyRange band = a.Band(b, i);
          keys += static_cast<double>(std::min(band.end - band.begin, a.indices.shape[2]));
          continue;
        }
        ranges.clear();
        AppendKeyRanges(a, {.batch = b, .head = h, .query = i + queries / 2}, ranges);
        for (const KeyRange& range : ranges) keys += static_cast<double>(queries * (range.end - range.begin));
      }
    }
  }
  return a.blocks ? keys : keys * static_cast<double>(a.q_heads());
}

double ShareWithin(const Attention& a, double work) {
  return DenseWork(a) <= work ? 1 : work / std::max(work, VisibleKeys(a) * KeyWork(a));
}

// Half at the edges of tiles of 16 to 256 rows, the last edges first, and half anywhere.
std::vector<int64_t> SampleQueries(int64_t length, int64_t count, uint64_t seed) {
  Random random(seed);
  std::set<int64_t> queries = {0, length - 1};
  const auto add_edge = [&](int64_t edge) {
    if (edge > 0 && std::ssize(queries) + 2 <= std::max(count / 2, kFewestQueries)) queries.insert({edge - 1, edge});
  };
  for (int64_t tile = 256; tile >= 16; tile /= 2) add_edge((length - 1) / tile * tile);
  for (int64_t tries = 0; tries < count / 4; ++tries) {
    const int64_t tile = int64_t{16} << random.Between(0, 4);
    add_edge(random.Between(0, (length - 1) / tile) * tile);
  }
  while (std::ssize(queries) < count) queries.insert(random.Between(0, length - 1));
  return {queries.begin(), queries.end()};
}

std::set<int64_t> SampleKeyHeads(const Attention& a, double share) {
  const int64_t heads = a.batch() * a.kv_heads();
  const int64_t count = std::min(heads, std::max<int64_t>(2, static_cast<int64_t>(share * static_cast<double>(heads))));
  std::set<int64_t> sample;
  for (int64_t n = 0; n < count; ++n) sample.insert(sample.end(), n * (heads - 1) / std::max<int64_t>(count - 1, 1));
  return sample;
}

void ChooseKeyHeads(const Attention& a, double share, std::optional<int64_t> suspect, Expected& expected) {
  const int64_t group = a.q_heads() / a.kv_heads();
  std::set<int64_t> sample = SampleKeyHeads(a, share);
  if (suspect) sample.insert(*suspect);
  expected.sampled = std::ssize(sample) < a.batch() * a.kv_heads();
  for (const int64_t head : sample) {
    const int64_t b = head / a.kv_heads();
    for (int64_t h = head % a.kv_heads() * group, end = h + group; h < end; ++h)
      for (int64_t i = 0; i < a.QLen(b); ++i) expected.rows.push_back({.batch = b, .head = h, .query = i});
  }
}

bool HasWildElement(const Attention& a, const Output& output, const Tensor& got, int64_t batch, int64_t kv_head) {
  const int64_t heads = output.rows == Output::kByKey ? 1 : a.q_heads() / a.kv_heads();
  std::vector<double> row(a.Width(output));
  for (int64_t h = kv_head * heads; !row.empty() && h < (kv_head + 1) * heads; ++h) {
    for (int64_t token = 0; token < a.Length(output, batch); ++token) {
      ReadElements(got.dtype, got.At(batch, h, token), got.strides[3], std::ssize(row), row.data());
      if (!std::ranges::all_of(row, [](double x) { return std::fabs(x) <= kLargestGradient; })) return true;
    }
  }
  return false;
}

}  // namespace

double DenseWork(const Attention& a) {
  const double rows = static_cast<double>(a.batch() * a.q_heads()) * static_cast<double>(a.q.shape[2]);
  return rows * static_cast<double>(a.k.shape[2]) * KeyWork(a);
}

void ChooseRows(const Attention& a, double work, Expected& expected, std::optional<int64_t> suspect) {
  if (a.q_heads() == 0) return;
  const double share = ShareWithin(a, work);
  if (a.dout) return ChooseKeyHeads(a, share, suspect, expected);
  const auto count_of = [&](int64_t b) {
    return std::min(a.QLen(b), std::max(kFewestQueries, static_cast<int64_t>(share * static_cast<double>(a.QLen(b)))));
  };
  int64_t total = 0;
  for (int64_t b = 0; b < a.batch(); ++b) total += count_of(b) * a.q_heads();
  expected.rows.reserve(total);

  const int64_t group = a.q_heads() / a.kv_heads();
  std::vector<int64_t> queries;
  for (int64_t b = 0; b < a.batch(); ++b) {
    const int64_t count = count_of(b);
    const bool sampled = count < a.QLen(b);
    expected.sampled |= sampled;
    for (int64_t h = 0; h < a.q_heads(); ++h) {
      if (sampled && h % group == 0) queries = SampleQueries(a.QLen(b), count, b * a.q_heads() + h);
      for (int64_t i = 0; i < count; ++i) {
        expected.rows.push_back({.batch = b, .head = h, .query = sampled ? queries[i] : i});
      }
    }
  }
}

std::optional<int64_t> SuspectKeyHead(const Attention& a, const Outputs& outputs) {
  if (!a.dout || DenseWork(a) <= kSampleAbove) return std::nullopt;
  const std::set<int64_t> sample = SampleKeyHeads(a, ShareWithin(a, kSampleAbove));
  for (int64_t head = 0; head < a.batch() * a.kv_heads(); ++head) {
    if (sample.contains(head)) continue;
    for (const OutputId id : {kDq, kDk, kDv})
      if (outputs[id] && HasWildElement(a, kOutputs[id], outputs[id], head / a.kv_heads(), head % a.kv_heads()))
        return head;
  }
  return std::nullopt;
}

}  // namespace attnfuzz
