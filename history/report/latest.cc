#include "history/report/latest.h"

#include <algorithm>
#include <bit>
#include <map>
#include <nlohmann/json.hpp>

#include "history/drift/ancestry.h"
#include "history/report/geometric_mean.h"

namespace attnfuzz {
namespace {

constexpr int64_t kSampleBlocks = 64, kBlockRows = 1000;
// Below this the answer needed next to no rounding, and the figure, which can be as small as any, says little.
constexpr double kLeastRms = 0.25;

void AddRows(Statement row, bool fuzzed, Latest& latest) {
  while (row.Next()) {
    if (!std::isfinite(row.Real(3)) || row.Real(3) < kLeastRms) continue;
    latest.rows.try_emplace(row.Int(0),
                            Latest::Row{static_cast<DType>(row.Int(1)), fuzzed, row.Int(2), row.Real(3), row.Real(4)});
  }
}

// Reads evenly spaced blocks of the run. They are the same for each of its kernels, whose samples therefore pair up.
void SampleFuzzed(const Database& database, const Entry& entry, Latest& latest) {
  const int64_t first = database.QueryInt("SELECT run FROM _entry WHERE id = ?", entry.id).value_or(0) << kSequenceBits;
  const int64_t last = database
                           .QueryInt("SELECT key FROM _fuzzed WHERE key >= ? AND key < ? ORDER BY key DESC LIMIT 1",
                                     first, first + (int64_t{1} << kSequenceBits))
                           .value_or(first);
  const int64_t block =
      kBlockRows *
      database.QueryInt("SELECT json_extract(covered, '$.one_in') FROM _entry WHERE id = ?", entry.id).value_or(1);
  const int64_t stride = std::max(block, (last - first) / kSampleBlocks + 1);
  for (int64_t start = first; start <= last; start += stride) {
    AddRows(database.Query("SELECT case_id, dtype, kv_len, rms, ns FROM _fuzzed "
                           "WHERE key >= ? AND key < ? AND entry = ? AND verdict = 0",
                           start, start + block, entry.id),
            true, latest);
  }
}

// The latest replay that is not dwarfed by an earlier one, as a few regression cases are by a suite.
const Entry* LatestReplay(const Database& database, const std::vector<Entry>& entries) {
  const Entry* latest = nullptr;
  int64_t most = 0;
  for (const Entry& entry : entries) {
    if (!entry.has_pinned || !IsTracked(entry)) continue;
    const int64_t cases = database.QueryInt("SELECT sum(count) FROM _total WHERE entry = ?", entry.id).value_or(0);
    most = std::max(most, cases);
    if (4 * cases >= most) latest = &entry;
  }
  return latest;
}

json BinJson(uint64_t kv_len, std::vector<double>& values) {
  std::ranges::sort(values);
  const size_t count = values.size();
  return {{"kv_len", kv_len},
          {"cases", count},
          {"low", values[count / 10]},
          {"median", values[count / 2]},
          {"high", values[count - 1 - count / 10]}};
}

const Latest* MostShared(const std::vector<const Latest*>& kernels, DType dtype) {
  std::unordered_map<int64_t, int64_t> takers;
  for (const Latest* kernel : kernels) {
    for (const auto& [id, row] : kernel->rows) {
      if (row.dtype == dtype) ++takers[id];
    }
  }
  const Latest* best = nullptr;
  int64_t most = 0;
  for (const Latest* kernel : kernels) {
    int64_t shared = 0;
    for (const auto& [id, row] : kernel->rows) shared += row.dtype == dtype ? takers[id] - 1 : 0;
    if (shared > most) {
      most = shared;
      best = kernel;
    }
  }
  return best;
}

// False if the two share no case.
bool AddPaired(const Latest& kernel, const Latest& baseline, DType dtype, json& rows) {
  GeometricMean rms, rms_ratio, time_ratio;
  for (const auto& [id, row] : kernel.rows) {
    const auto same = baseline.rows.find(id);
    if (row.dtype != dtype || same == baseline.rows.end()) continue;
    rms.Add(row.rms);
    rms_ratio.Add(row.rms / same->second.rms);
    time_ratio.Add(row.ns / same->second.ns);
  }
  if (rms.count() == 0) return false;
  rows.push_back({{"dtype", Name(dtype)},
                  {"kernel", kernel.kernel},
                  {"baseline", baseline.kernel},
                  {"cases", rms.count()},
                  {"rms", rms.value()},
                  {"rms_ratio", rms_ratio.value()},
                  {"time_ratio", time_ratio.value()}});
  return true;
}

}  // namespace

Latest ReadLatest(const Database& database, const std::vector<Entry>& entries) {
  Latest latest{.kernel = entries.front().info.kernel};
  if (const Entry* replay = LatestReplay(database, entries)) {
    AddRows(database.Query("SELECT case_id, dtype, kv_len, rms, ns FROM _pinned JOIN _case c ON c.id = case_id "
                           "WHERE entry = ? AND verdict = 0",
                           replay->id),
            false, latest);
  }
  const auto search =
      std::find_if(entries.rbegin(), entries.rend(), [](const Entry& entry) { return entry.command == "fuzz"; });
  if (search != entries.rend()) SampleFuzzed(database, *search, latest);
  return latest;
}

json LengthsJson(const Latest& latest) {
  std::map<std::pair<DType, bool>, std::map<uint64_t, std::vector<double>>> groups;
  for (const auto& [id, row] : latest.rows)
    groups[{row.dtype, row.fuzzed}][std::bit_ceil(static_cast<uint64_t>(row.kv_len))].push_back(row.rms);
  json series = json::array();
  for (auto& [group, by_length] : groups) {
    json bins = json::array();
    for (auto& [kv_len, values] : by_length) bins.push_back(BinJson(kv_len, values));
    series.push_back({{"dtype", Name(group.first)}, {"source", group.second ? "fuzzed" : "pinned"}, {"bins", bins}});
  }
  return series;
}

json SideBySideJson(const std::vector<Latest>& kernels) {
  json rows = json::array();
  for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
    std::vector<const Latest*> left;
    for (const Latest& kernel : kernels) left.push_back(&kernel);
    while (const Latest* baseline = MostShared(left, dtype)) {
      AddPaired(*baseline, *baseline, dtype, rows);
      std::vector<const Latest*> unpaired;
      for (const Latest* kernel : left) {
        if (kernel != baseline && !AddPaired(*kernel, *baseline, dtype, rows)) unpaired.push_back(kernel);
      }
      left = std::move(unpaired);
    }
  }
  return rows;
}

}  // namespace attnfuzz
