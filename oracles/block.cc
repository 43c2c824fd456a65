// Three passes over a block's scores: compute them and their maximum, sum their exponentials, then turn them into
// weights and weight errors for the products with V. Rows lie across the lanes, so nothing is reduced until a pass
// ends.
#include "oracles/block.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>
#include <optional>

#include "oracles/block_memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "oracles/block.cc"
#include <hwy/foreach_target.h>
// The rest must follow foreach_target.h.
#include <hwy/highway.h>

#include "oracles/block_products-inl.h"

HWY_BEFORE_NAMESPACE();

#define ATTNFUZZ_BUDGET_TARGET HWY_NAMESPACE
#include "oracles/budget.h"

namespace attnfuzz::HWY_NAMESPACE {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Exponentials stop falling here. No budget can tell, even grown by e^100 under `low-sums`, and no product of such a
// weight is subnormal.
constexpr double kLeastExponent = -300;
constexpr double kLeastWeight = 0x1p-432;  // Just above e^-300. Lighter keys add nothing to the output.

// A chunk whose weight errors are all below this is left out: times the largest value, 2^32, its weights make less
// than 2^-39 of the budget's floor.
constexpr double kNegligibleError = 0x1p-220;

struct VectorMath {
  using Number = Vector;
  static HWY_INLINE Vector Of(double x) { return hn::Set(Doubles(), x); }
  static HWY_INLINE Vector Abs(Vector x) { return hn::Abs(x); }
  static HWY_INLINE Vector Min(Vector x, Vector y) { return hn::Min(x, y); }
  static HWY_INLINE Vector Max(Vector x, Vector y) { return hn::Max(x, y); }
  // Within 2 ulp up to kLargestExponent. With so narrow a range, it needs half of the instructions of hn::Exp.
  static HWY_INLINE Vector Exp(Vector x) {
    x = hn::Max(x, Of(kLeastExponent));
    // Adding this rounds x / ln 2 to a whole number, and leaves that with the exponent's bias in the low bits.
    const Vector rounder = Of(0x1.8p52 + 1023), rounded = hn::MulAdd(x, Of(std::numbers::log2e), rounder),
                 n = rounded - rounder;
    const Vector r =
        hn::NegMulAdd(n, Of(1.90821492927058770002e-10), hn::NegMulAdd(n, Of(6.93147180369123816490e-01), x));
    constexpr double kFactorials[] = {1, 1, 2, 6, 24, 120, 720, 5040, 40320, 362880, 3628800, 39916800, 479001600};
    Vector series = Of(1 / 6227020800.0);
#pragma GCC unroll 13
    for (int k = 12; k >= 0; --k) series = hn::MulAdd(series, r, Of(1 / kFactorials[k]));
    return series * hn::BitCast(Doubles(), hn::ShiftLeft<52>(hn::BitCast(hn::RebindToUnsigned<Doubles>(), rounded)));
  }
  static HWY_INLINE Vector IfAbove(Vector x, Vector y, Vector yes, Vector no) { return hn::IfThenElse(x > y, yes, no); }
};
using Formula = KeyBudget<VectorMath>;

HWY_INLINE Vector Of(double x) { return VectorMath::Of(x); }

// A number for each row of a block. In a block narrower than a vector, the rows repeat across the lanes.
struct PerRow {
  HWY_INLINE Vector At(int64_t lane) const { return LoadDoubles(values + lane); }
  HWY_INLINE void Set(int64_t lane, Vector vector) { StoreDoubles(vector, values + lane); }
  HWY_INLINE void Add(int64_t lane, Vector vector) { Set(lane, At(lane) + vector); }
  HWY_INLINE void Raise(int64_t lane, Vector vector) { Set(lane, hn::Max(At(lane), vector)); }
  double& operator[](int64_t lane) { return values[lane]; }

  alignas(64) double values[kBlockRows];
};

// T is the type of the budget's own products.
template <typename T>
class BlockOracle {
 public:
  BlockOracle(const Attention& attention, const Arithmetic& arithmetic, const Block& block, int64_t width,
              Expected& expected)
      : attention_(attention),
        c_(arithmetic),
        block_(block),
        expected_(expected),
        width_(width),
        span_(std::max(width, kLanes)),
        memory_(ThreadBlockMemory()),
        products_(attention, block, width, memory_),
        scale_(attention.Scale()),
        size_underflow_(products_.SizeUnderflow()),
        size_scale_(std::fabs(scale_) * (1 + products_.SizeSlack())) {
    for (int64_t lane = 0; lane < span_; lane += kLanes) {
      for (PerRow* sum : {&query_sum_, &keys_, &max_dot_, &sum_, &shift_, &heavy_keys_, &unrounded_, &moved_,
                          &all_errors_, &largest_error_}) {
        sum->Set(lane, Of(0));
      }
      max_.Set(lane, Of(-kInfinity));
    }
  }

  // Returns the largest |q.k x scale|, or nothing if T was too coarse for a decided row.
  std::optional<double> Run() {
    LoadQueries();
    Score();
    SumExponentials();
    if (c_.Has(kLowSums)) CountHeavyKeys();
    Weigh();
    if (kRounded && TooCoarse()) return std::nullopt;
    return WriteRows();
  }

 private:
  static constexpr bool kRounded = BlockProducts<T>::kRounded;
  using Mask = hn::Mask<Doubles>;

  // What the later passes need of a vector of rows.
  struct Rows {
    Vector max, inverse_sum, log_sum, shift, top, query_sum;
  };

  struct Weight {
    Mask seen;
    Vector error, p, high;  // `error` is the score's. `p` and `high` are 0 for a hidden key.
  };

  void LoadQueries() {
    const Tensor& q = attention_.q;
    auto* query = memory_.query.Take<double>(attention_.head_dim());
    for (int r = 0; r < block_.count && attention_.head_dim() > 0; ++r) {
      const ExpectedRow& row = expected_.rows[block_.rows[r]];
      const int64_t count = attention_.head_dim();
      ReadElements(q.dtype, q.At(row.batch, row.head, row.query), 1, count, query);
      int64_t tame = 0;
      for (int64_t d = 0; d < count; ++d) tame += std::fabs(query[d]) <= c_.limit ? 1 : 0;
      if (tame < count) {
        facts_[r].tame = false;
        facts_[r].nan_query = std::any_of(query, query + count, [](double x) { return std::isnan(x); });
        continue;
      }
      products_.SetQuery(r, query);
      for (int64_t d = 0; c_.Has(kPrescale) && d < count; ++d) query_sum_[r] += std::fabs(query[d]);
    }
    Repeat(query_sum_);
  }

  void AllocateScores() {
    int64_t count = 0;
    for (const KeyRange chunk : memory_.keys.chunks()) count += RoundUp(chunk.end - chunk.begin, kPadding) * width_;
    scores_ = memory_.scores.Take<double>(count);
    const bool biased = attention_.mask && attention_.mask.dtype != DType::kBool;
    dots_ = biased ? memory_.dots.Take<double>(count) : scores_;
    exponentials_ = memory_.exponentials.Take<double>(count);
    sizes_ = memory_.sizes.Take<T>(count);
    key_sums_ = c_.Has(kPrescale) ? memory_.inputs.Take<double>(count) : nullptr;
    tile_ = memory_.tile.Take<double>(kChunkKeys * width_);
    error_tile_ = memory_.error_tile.Take<T>(kChunkKeys * width_);
  }

  void Score() {
    BlockKeys& keys = memory_.keys;
    keys.Plan(attention_, block_, expected_);
    AllocateScores();
    memory_.chunks.clear();
    int64_t at = 0;
    for (const KeyRange range : keys.chunks()) {
      const int64_t count = (range.end - range.begin) * width_;
      const ScoredChunk chunk{range, at, RoundUp(count, kLanes)};
      const bool open = chunk.count == count && keys.IsOpen(range);
      if (!open && !keys.FillBias(range, width_, chunk.count, tile_, facts_.data())) continue;
      products_.Dots(range, dots_ + at, sizes_ + at, key_sums_ == nullptr ? nullptr : key_sums_ + at);
      AddBias(chunk, open ? nullptr : tile_);
      memory_.chunks.push_back(chunk);
      at += RoundUp(range.end - range.begin, kPadding) * width_;
    }
    FoldMax(max_);
    FoldMax(max_dot_);
    FoldSum(keys_);
    for (int64_t lane = 0; lane < span_; ++lane) max_[lane] = keys_[lane] == 0 ? 0 : max_[lane];
  }

  void AddBias(const ScoredChunk& chunk, const double* bias) {
    double *dots = dots_ + chunk.at, *scores = scores_ + chunk.at;
    const Vector scale = Of(scale_);
    const int64_t count = chunk.count, span = span_;
    for (int64_t lane = 0; lane < span; lane += kLanes) {
      Vector max = Of(-kInfinity), max_dot = Of(0), keys = Of(0);
      for (int64_t i = lane; i < count; i += span) {
        const Vector added = bias == nullptr ? Of(0) : LoadDoubles(bias + i);
        const Mask seen = added > Of(-kInfinity);
        const Vector dot = hn::IfThenElseZero(seen, LoadDoubles(dots + i) * scale), score = dot + added;
        StoreDoubles(dot, dots + i);
        StoreDoubles(score, scores + i);
        max = hn::Max(max, score);
        max_dot = hn::Max(max_dot, hn::Abs(dot));
        keys = keys + hn::IfThenElseZero(seen, Of(1));
      }
      max_.Raise(lane, max);
      max_dot_.Raise(lane, max_dot);
      keys_.Add(lane, keys);
    }
  }

  // Meaningless for a hidden key.
  HWY_INLINE Vector ScoreError(int64_t at, Vector score, Vector max, Vector query_sum) const {
    const Vector size = (LoadDoubles(sizes_ + at) + Of(size_underflow_)) * Of(size_scale_);
    const Vector inputs = key_sums_ == nullptr ? query_sum : query_sum + LoadDoubles(key_sums_ + at);
    return Formula::ScoreError(c_, LoadDoubles(dots_ + at), size, score, max, inputs);
  }

  void SumExponentials() {
    for (const ScoredChunk& chunk : memory_.chunks) {
      for (int64_t lane = 0; lane < span_; lane += kLanes) {
        const Vector max = max_.At(lane);
        Vector sum = Of(0);
        for (int64_t at = chunk.at + lane; at < chunk.at + chunk.count; at += span_) {
          const Vector score = LoadDoubles(scores_ + at);
          const Vector exponential = VectorMath::Exp(score - max);
          StoreDoubles(exponential, exponentials_ + at);
          sum = sum + exponential;  // A hidden key adds e^-300 to a sum of at least 1.
          const Mask top = score == max;
          if (hn::AllFalse(Doubles(), top)) continue;
          shift_.Raise(lane, hn::IfThenElseZero(top, ScoreError(at, score, max, query_sum_.At(lane))));
        }
        sum_.Add(lane, sum);
      }
    }
    FoldSum(sum_);
    FoldMax(shift_);
    for (int64_t r = 0; r < width_; ++r) {
      facts_[r].sees_key = keys_[r] > 0;
      const bool live = r < block_.count && facts_[r].tame && facts_[r].sees_key, dominant = live && sum_[r] < 2;
      log_sum_[r] = live ? std::log(sum_[r]) : kInfinity;  // Other rows get no weight, and so keep no chunk in play.
      top_[r] = dominant ? max_[r] : kInfinity;
      if (!dominant) shift_[r] = 0;
    }
    for (PerRow* values : {&log_sum_, &top_, &shift_}) Repeat(*values);
  }

  HWY_INLINE Rows RowsAt(int64_t lane) const {
    return {max_.At(lane),   Of(1) / sum_.At(lane), log_sum_.At(lane),
            shift_.At(lane), top_.At(lane),         query_sum_.At(lane)};
  }

  HWY_INLINE Weight WeightAt(int64_t at, const Rows& rows) const {
    const Vector score = LoadDoubles(scores_ + at), log_p = score - rows.max - rows.log_sum;
    const Mask seen = log_p > Of(-kInfinity);
    const Vector error = hn::IfThenElseZero(hn::AndNot(score == rows.top, seen),
                                            ScoreError(at, score, rows.max, rows.query_sum) + rows.shift);
    const Vector p = hn::IfThenElseZero(seen, LoadDoubles(exponentials_ + at) * rows.inverse_sum);
    if (hn::AllTrue(Doubles(), error < Of(0x1p-6))) {  // This cubic is then above e^error, by under 1e-6 of `error`.
      const Vector growth = hn::MulAdd(hn::MulAdd(error, Of(0.17), Of(0.5)), error, Of(1)) * error;
      return {seen, error, p, hn::MulAdd(p, growth, p)};
    }
    return {seen, error, p, hn::IfThenElseZero(seen, Formula::High(log_p, error))};
  }

  void CountHeavyKeys() {
    for (const ScoredChunk& chunk : memory_.chunks) {
      for (int64_t lane = 0; lane < span_; lane += kLanes) {
        const Rows rows = RowsAt(lane);
        for (int64_t at = chunk.at + lane; at < chunk.at + chunk.count; at += span_) {
          heavy_keys_.Add(lane, Formula::Heavy(c_, WeightAt(at, rows).high));
        }
      }
    }
    FoldSum(heavy_keys_);
  }

  void Weigh() {
    for (int64_t lane = 0; lane < span_; lane += kLanes) underflow_.Set(lane, Formula::Underflow(c_, shift_.At(lane)));
    for (const ScoredChunk& chunk : memory_.chunks) {
      bool matters = false;
      for (int64_t lane = 0; lane < span_; lane += kLanes) matters |= WeighColumn(chunk, lane);
      if (matters) products_.Add(chunk.keys, tile_, error_tile_);
    }
    products_.Settle();
    FoldSum(unrounded_);
    FoldSum(moved_);
  }

  // Writes the weights and their errors for one vector of rows. Returns whether any of them matters.
  bool WeighColumn(const ScoredChunk& chunk, int64_t lane) {
    const Rows rows = RowsAt(lane);
    const Vector keys = keys_.At(lane), underflow = underflow_.At(lane);
    const bool low_sums = c_.Has(kLowSums);
    const auto growth = low_sums ? Formula::Growth(c_, keys, heavy_keys_.At(lane)) : Formula::SumGrowth{Of(0), Of(0)};
    // A weight that cannot reach this makes less than 1e-4 of the budget's floor.
    const Vector least_high = Of(low_sums ? 0x1p-316 : kLeastF32Error);
    Vector unrounded_sum = Of(0), moved = Of(0), all_errors = Of(0), largest_error = Of(0);
    for (int64_t i = lane; i < chunk.count; i += span_) {
      const Weight weight = WeightAt(chunk.at + i, rows);
      const Vector unrounded = Formula::Unrounded(weight.p, weight.high, keys, rows.max);
      Vector error = Formula::WeightError(c_, unrounded, weight.high, underflow);
      unrounded_sum = unrounded_sum + unrounded;
      moved = moved + error;
      if (low_sums) error = error + Formula::SumError(c_, weight.high, growth);
      all_errors = all_errors + error;
      largest_error = hn::Max(largest_error, hn::IfThenElseZero(weight.high > least_high, weight.error));
      StoreDoubles(hn::IfThenElseZero(weight.p > Of(kLeastWeight), weight.p), tile_ + i);
      StoreDoubles(hn::IfThenElseZero(weight.seen, BlockProducts<T>::Encode(error)), error_tile_ + i);
    }
    unrounded_.Add(lane, unrounded_sum);
    moved_.Add(lane, moved);
    all_errors_.Add(lane, all_errors);
    largest_error_.Raise(lane, largest_error);
    return !hn::AllTrue(Doubles(), all_errors < Of(kNegligibleError));
  }

  // An exponential multiplies the slack of a score's error by that error. It may cost a budget 2^-11.
  bool TooCoarse() {
    for (int r = 0; r < block_.count; ++r) {
      if (!(moved_[r] <= kUndecidedAbove)) continue;
      if (all_errors_[r] > kMostF32Error || 2 * products_.SizeSlack() * largest_error_[r] > 0x1p-11) return true;
    }
    return false;
  }

  double WriteRows() {
    double max_score = 0;
    for (int r = 0; r < block_.count; ++r) {
      ExpectedRow& row = expected_.rows[block_.rows[r]];
      Classify(facts_[r], row);
      if (!row.live) continue;
      row.lse = max_[r] + log_sum_[r];
      const RowBudget budget(c_, {keys_[r], max_[r], row.lse, shift_[r], unrounded_[r], moved_[r]});
      row.decided = budget.decided();
      row.lse_budget = budget.Lse();
      const size_t at = block_.rows[r] * expected_.v_dim;
      const double left_out = keys_[r] * kNegligibleError * c_.limit;
      products_.WriteRow(r, budget, left_out, expected_.out.data() + at, expected_.budget.data() + at);
      max_score = std::max(max_score, max_dot_[r]);
    }
    return max_score;
  }

  void Repeat(PerRow& values) const {
    for (int64_t lane = width_; lane < kLanes; ++lane) values[lane] = values[lane - width_];
  }
  void FoldSum(PerRow& values) const {
    for (int64_t lane = kLanes - 1; lane >= width_; --lane) values[lane - width_] += values[lane];
    Repeat(values);
  }
  void FoldMax(PerRow& values) const {
    for (int64_t lane = kLanes - 1; lane >= width_; --lane) {
      values[lane - width_] = std::max(values[lane - width_], values[lane]);
    }
    Repeat(values);
  }

  const Attention& attention_;
  const Arithmetic c_;
  const Block& block_;
  Expected& expected_;
  const int64_t width_;  // The block's rows, rounded up to a power of two.
  const int64_t span_;   // The distance between vectors that hold the same rows.
  BlockMemory& memory_;
  BlockProducts<T> products_;
  const double scale_, size_underflow_, size_scale_;

  // [key][row], for the whole block. Without an additive mask, the dots are the scores.
  double *scores_ = nullptr, *dots_ = nullptr, *exponentials_ = nullptr, *key_sums_ = nullptr;
  T* sizes_ = nullptr;
  // [key][row], for one chunk. The first holds its biases, and later its weights.
  double* tile_ = nullptr;
  T* error_tile_ = nullptr;

  std::array<RowFacts, kBlockRows> facts_;
  PerRow query_sum_, keys_, max_, max_dot_, sum_, log_sum_, shift_, underflow_, heavy_keys_, unrounded_, moved_;
  PerRow top_;            // The dominant key's score, or infinity.
  PerRow all_errors_;     // As `moved_`, with the errors of `low-sums`.
  PerRow largest_error_;  // Among the scores of keys that matter.
};

}  // namespace

double ExpectBlockImpl(const Attention& attention, const Arithmetic& arithmetic, const Block& block,
                       Expected& expected) {
  constexpr int64_t kLongestF32Dot = 1024;  // Its slack is 2^-14.
  const auto width = static_cast<int64_t>(std::bit_ceil(static_cast<unsigned>(block.count)));
  if (width >= kLanesOf<float> && attention.head_dim() <= kLongestF32Dot) {
    if (const auto max_score = BlockOracle<float>(attention, arithmetic, block, width, expected).Run())
      return *max_score;
  }
  return *BlockOracle<double>(attention, arithmetic, block, width, expected).Run();
}

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnfuzz {

HWY_EXPORT(ExpectBlockImpl);

double ExpectBlock(const Attention& attention, const Arithmetic& arithmetic, const Block& block, bool tame_head,
                   Expected& expected) {
  if (tame_head) return HWY_DYNAMIC_DISPATCH(ExpectBlockImpl)(attention, arithmetic, block, expected);
  for (int r = 0; r < block.count; ++r) InspectRow(attention, false, expected.rows[block.rows[r]]);
  return 0;
}

BlockMemory& ThreadBlockMemory() {
  thread_local BlockMemory memory;
  return memory;
}

void TrimBlockMemory() {
  BlockMemory& memory = ThreadBlockMemory();
  for (Buffer* buffer : {&memory.scores, &memory.dots, &memory.exponentials, &memory.sizes, &memory.inputs})
    buffer->Trim();
}

}  // namespace attnfuzz
#endif
