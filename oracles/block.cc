// Two passes over a block's keys. The first computes the scores and their exponentials, against the largest score so
// far. The second turns those into weights and weight errors for the products with V. Rows lie across the lanes, so
// nothing is reduced until a pass ends.
#include "oracles/block.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <optional>
#include <utility>

#include "oracles/block_memory.h"
#include "oracles/compare.h"
#include "oracles/sink.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "oracles/block.cc"
#include <hwy/foreach_target.h>
// The rest must follow foreach_target.h.
#include <hwy/highway.h>

#include "oracles/block_math-inl.h"
#include "oracles/block_products-inl.h"

HWY_BEFORE_NAMESPACE();

#define ATTNFUZZ_BUDGET_TARGET HWY_NAMESPACE
#include "oracles/budget.h"

namespace attnfuzz::HWY_NAMESPACE {
namespace {

constexpr double kLeastWeight = 0x1p-432;  // Just above e^-300. Lighter keys add nothing to the output.

// A chunk whose weight errors are all below this is left out: times the largest value, 2^32, its weights make less
// than 2^-39 of the budget's floor.
constexpr double kNegligibleError = 0x1p-220;

using Formula = KeyBudget<VectorMath>;
using Rule = ScoreRule<VectorMath>;

// T is the type of the budget's own products.
template <typename T>
class BlockOracle {
 public:
  BlockOracle(const Attention& attention, const Arithmetic& arithmetic, const Block& block, int64_t width,
              bool row_budgets, Expected& expected)
      : attention_(attention),
        c_(arithmetic),
        block_(block),
        expected_(expected),
        width_(width),
        span_(std::max(width, kLanes)),
        memory_(ThreadBlockMemory()),
        products_(attention, block, width, row_budgets, memory_),
        tile_(memory_.tile.Take<double>(kChunkKeys * width)),
        error_tile_(memory_.error_tile.Take<T>(kChunkKeys * width)),
        size_underflow_(products_.SizeUnderflow()),
        size_scale_(std::fabs(arithmetic.scoring.scale) * (1 + products_.SizeSlack())) {
    for (int64_t lane = 0; lane < span_; lane += kLanes) {
      for (PerRow* sum : {&query_error_, &key_error_, &highest_, &keys_, &max_dot_, &sum_, &shift_, &heavy_keys_,
                          &unrounded_, &moved_, &all_errors_, &largest_error_, &reach_}) {
        sum->Set(lane, Of(0));
      }
      max_.Set(lane, Of(std::numeric_limits<double>::lowest()));
    }
  }

  // Returns the largest |q.k x scale|, or nothing if T was too coarse for a decided row.
  std::optional<double> Run() {
    LoadQueries();
    Score();
    Normalize();
    if (c_.Has(kLowSums) || c_.Has(kFp8Weights)) SurveyWeights();
    Weigh();
    if (kRounded && TooCoarse()) return std::nullopt;
    return WriteRows();
  }

 private:
  static constexpr bool kRounded = BlockProducts<T>::kRounded;
  using Mask = hn::Mask<Doubles>;

  // What the second pass needs of a vector of rows in one chunk. Unlike members, these copies can stay in registers
  // across a store.
  struct Column {
    ScoredChunk chunk;
    Arithmetic c;
    Vector size_scale, size_floor, max, log_sum, shift, top, query_error, key_error;
    Vector scored_max, merged_max;  // The size of `max`, with the reach of ALiBi.
    Vector to_weight;               // From the chunk's exponentials.
  };

  struct Weight {
    Mask seen;
    Vector error, p, high;  // `error` is the score's. `p` and `high` are 0 for a hidden key.
  };

  void LoadQueries() {
    auto* query = memory_.query.Take<double>(attention_.head_dim());
    for (int r = 0; r < block_.count && attention_.head_dim() > 0; ++r) {
      const ExpectedRow& row = expected_.rows[block_.rows[r]];
      const int64_t count = attention_.head_dim();
      ReadRow(attention_.q, attention_.q_scales, row.batch, row.head, row.query, query);
      int64_t tame = 0;
      ATTNFUZZ_SHORT_LOOP
      for (int64_t d = 0; d < count; ++d) tame += std::fabs(query[d]) <= c_.limit ? 1 : 0;
      if (tame < count) {
        facts_[r].tame = false;
        facts_[r].nan_query = std::any_of(query, query + count, [](double x) { return std::isnan(x); });
        continue;
      }
      products_.SetQuery(r, query);
      double sum = 0, peak = 0;
      for (int64_t d = 0; c_.scoring.HasInputError() && d < count; ++d) {
        sum += std::fabs(query[d]);
        peak = std::max(peak, std::fabs(query[d]));
      }
      query_error_[r] = c_.scoring.QueryError(sum);
      key_error_[r] = c_.scoring.KeyError(peak);
    }
    query_error_.Repeat(width_);
    key_error_.Repeat(width_);
  }

  const ExpectedRow& Row(int64_t r) const { return expected_.rows[block_.rows[r]]; }

  // Those of a live row that has a sink, once the first pass is complete.
  std::optional<SinkTerms> SinkOf(int r) {
    const double sink = attention_.Sink(Row(r).head);
    if (sink == -kInfinity || log_sum_[r] == kInfinity) return std::nullopt;
    return SinkTerms(c_, sink, query_error_[r], reach_[r], max_[r], log_sum_[r]);
  }

  void AddSinksToSums() {
    for (int r = 0; r < block_.count; ++r) {
      const double sink = attention_.Sink(Row(r).head), max = std::max(max_[r], sink);
      if (sink == -kInfinity || keys_[r] == 0) continue;
      sum_[r] = sum_[r] * std::exp(max_[r] - max) + std::exp(sink - max);
      max_[r] = max;
      ++keys_[r];
    }
    keys_.Repeat(width_);
  }

  RowSums SumsOf(int r) {
    RowSums sums{keys_[r], max_[r], max_[r] + log_sum_[r], shift_[r], unrounded_[r], moved_[r], products_.Walk(r)};
    if (const auto sink = SinkOf(r)) sink->AddTo(c_, underflow_[r], sums);
    return sums;
  }

  void Score() {
    BlockKeys& keys = memory_.keys;
    keys.Plan(attention_, block_, expected_);
    const ChunkLayout layout{.width = width_,
                             .span = span_,
                             .size_bytes = sizeof(T),
                             .biased = !c_.scoring.IsLinear() || attention_.alibi_slopes ||
                                       (attention_.mask && attention_.mask.dtype != DType::kBool),
                             .key_sums = c_.scoring.HasInputError()};
    size_t size = 0;
    for (const KeyRange range : keys.chunks()) size += layout.Bytes(RoundUp(range.end - range.begin, kPadding));
    std::span<std::byte> unused(memory_.scored.Take<std::byte>(static_cast<int64_t>(size)), size);
    memory_.chunks.clear();
    for (const KeyRange range : keys.chunks()) {
      const int64_t count = (range.end - range.begin) * width_;
      ScoredChunk chunk{range, RoundUp(count, kLanes)};
      chunk.open = chunk.count == count && c_.scoring.IsLinear() && keys.IsOpen(range);
      if (!chunk.open && !keys.FillBias(range, width_, chunk.count, tile_, facts_.data())) continue;
      layout.Place(RoundUp(range.end - range.begin, kPadding), unused, chunk);
      products_.Dots(range, chunk.dots, static_cast<T*>(chunk.sizes), chunk.key_sums,
                     unused.first(std::min(unused.size(), chunk.bytes.size())));
      for (int64_t lane = 0; lane < span_; lane += kLanes) {
        Exponentiate(chunk, lane, chunk.open ? ScoreColumn<true>(chunk, lane) : ScoreColumn<false>(chunk, lane));
      }
      memory_.chunks.push_back(chunk);
    }
  }

  // Scales the dots of one vector of rows, and adds the biases in `tile_`. Returns the largest score so far.
  template <bool kOpen>
  HWY_INLINE Vector ScoreColumn(const ScoredChunk& chunk, int64_t lane) {
    double *dots = chunk.dots, *scores = chunk.scores;
    const double* bias = tile_;
    const Scoring scoring = c_.scoring;
    const Vector scale = Of(scoring.scale);
    Vector max = max_.At(lane), max_dot = Of(0), keys = Of(0);
    for (int64_t i = lane, count = chunk.count, span = span_; i < count; i += span) {
      Vector added = kOpen ? Of(0) : LoadDoubles(bias + i);
      const Mask seen = added > Of(-kInfinity);
      Vector dot = hn::IfThenElseZero(seen, LoadDoubles(dots + i) * scale);
      if (!kOpen) Rule::MoveBias(scoring, dot, added);
      const Vector score = kOpen ? dot : Rule::Score(scoring, dot, added);
      if (!kOpen) StoreDoubles(dot, dots + i);
      StoreDoubles(score, scores + i);
      max = hn::Max(max, score);
      max_dot = hn::Max(max_dot, hn::Abs(dot));
      keys = keys + hn::IfThenElseZero(seen, Of(1));
    }
    max_dot_.Raise(lane, max_dot);
    keys_.Add(lane, keys);
    return max;
  }

  // The factor that moves exponentials from one maximum to another that is no lower.
  static HWY_INLINE Vector Rebase(Vector from, Vector to) {
    return hn::AllTrue(Doubles(), from == to) ? Of(1) : VectorMath::Exp(from - to);
  }

  HWY_INLINE void Exponentiate(const ScoredChunk& chunk, int64_t lane, Vector max) {
    const double* scores = chunk.scores;
    double* exponentials = chunk.exponentials;
    Vector sum = Of(0);
    for (int64_t i = lane, count = chunk.count, span = span_; i < count; i += span) {
      const Vector exponential = VectorMath::Exp(LoadDoubles(scores + i) - max);
      StoreDoubles(exponential, exponentials + i);
      sum = sum + exponential;  // A hidden key adds at most e^-300 to what ends as at least 1.
    }
    if (!memory_.chunks.empty()) sum = hn::MulAdd(sum_.At(lane), Rebase(max_.At(lane), max), sum);
    sum_.Set(lane, sum);
    max_.Set(lane, max);
    StoreDoubles(max, chunk.max + lane);
  }

  // Completes what the first pass has learnt of each row.
  void Normalize() {
    const Vector own_max = max_.At(0);  // In a narrow block, a row's lanes have seen different keys.
    max_.FoldMax(width_);
    sum_.Set(0, sum_.At(0) * Rebase(own_max, max_.At(0)));
    sum_.FoldSum(width_);
    max_dot_.FoldMax(width_);
    keys_.FoldSum(width_);
    if (attention_.sinks) AddSinksToSums();
    for (int r = 0; attention_.alibi_slopes && r < block_.count; ++r)
      reach_[r] = AlibiReach(attention_, block_.batch, Row(r).head);
    for (int64_t r = 0; r < width_; ++r) {
      facts_[r].sees_key = keys_[r] > 0;
      const bool live = r < block_.count && facts_[r].tame && facts_[r].sees_key;
      log_sum_[r] = live ? std::log(sum_[r]) : kInfinity;  // Other rows get no weight, and so keep no chunk in play.
      inverse_sum_[r] = live ? 1 / sum_[r] : 0;
      top_[r] = live && sum_[r] < 1 / kDominantAbove ? max_[r] : kInfinity;
      if (!facts_[r].sees_key) max_[r] = 0;
    }
    for (PerRow* values : {&max_, &log_sum_, &inverse_sum_, &top_, &reach_}) values->Repeat(width_);
    for (int r = 0; attention_.sinks && r < block_.count; ++r)
      if (const auto sink = SinkOf(r)) shift_[r] = sink->Shift();
    for (int64_t lane = 0; lane < span_; lane += kLanes) FindShifts(lane);
    shift_.FoldMax(width_);
  }

  // A dominant key lies in the chunk where the maximum reaches its score.
  void FindShifts(int64_t lane) {
    const Vector top_score = top_.At(lane);
    Vector before = Of(-kInfinity);
    for (const ScoredChunk& chunk : memory_.chunks) {
      const Vector max = LoadDoubles(chunk.max + lane);
      const Mask reached = hn::And(max == top_score, std::exchange(before, max) < max);
      if (hn::AllFalse(Doubles(), reached)) continue;
      const Column column = ColumnOf(chunk, lane);
      for (int64_t i = lane; i < chunk.count; i += span_) {
        const Mask top = LoadDoubles(chunk.scores + i) == top_score;
        if (!hn::AllFalse(Doubles(), top)) shift_.Raise(lane, hn::IfThenElseZero(top, ScoreError(column, i)));
      }
    }
  }

  HWY_INLINE Column ColumnOf(const ScoredChunk& chunk, int64_t lane) const {
    return {.chunk = chunk,
            .c = c_,
            .size_scale = Of(size_scale_),
            .size_floor = Of(size_underflow_ * size_scale_),
            .max = max_.At(lane),
            .log_sum = log_sum_.At(lane),
            .shift = shift_.At(lane),
            .top = top_.At(lane),
            .query_error = query_error_.At(lane),
            .key_error = key_error_.At(lane),
            .scored_max = hn::MulAdd(Of(kReachesInScore), reach_.At(lane), hn::Abs(max_.At(lane))),
            .merged_max = hn::Abs(max_.At(lane)) + reach_.At(lane),
            .to_weight = Rebase(LoadDoubles(chunk.max + lane), max_.At(lane)) * inverse_sum_.At(lane)};
  }

  static HWY_INLINE Vector Size(const Column& column, int64_t i) {
    return hn::MulAdd(LoadDoubles(static_cast<T*>(column.chunk.sizes) + i), column.size_scale, column.size_floor);
  }

  // Meaningless for a hidden key.
  static HWY_INLINE Vector ScoreError(const Column& column, int64_t i) {
    const ScoredChunk& chunk = column.chunk;
    const Vector inputs = chunk.key_sums == nullptr
                              ? Of(0)
                              : hn::MulAdd(column.key_error, LoadDoubles(chunk.key_sums + i), column.query_error);
    return Rule::Error(column.c.scoring, LoadDoubles(chunk.dots + i), Size(column, i), inputs,
                       LoadDoubles(chunk.scores + i), column.scored_max);
  }

  static HWY_INLINE Weight WeightAt(const Column& column, int64_t i) {
    const Vector score = LoadDoubles(column.chunk.scores + i), log_p = score - column.max - column.log_sum;
    const Mask seen = log_p > Of(-kInfinity);
    const Vector error =
        hn::IfThenElseZero(hn::AndNot(score == column.top, seen), ScoreError(column, i) + column.shift);
    const Vector p = hn::IfThenElseZero(seen, LoadDoubles(column.chunk.exponentials + i) * column.to_weight);
    if (hn::AllTrue(Doubles(), error < Of(kSmallExponent))) return {seen, error, p, TimesSmallExp(p, error)};
    return {seen, error, p, hn::IfThenElseZero(seen, Formula::High(log_p, error))};
  }

  // Counts the heavy keys, and finds the highest weight.
  void SurveyWeights() {
    for (const ScoredChunk& chunk : memory_.chunks) {
      for (int64_t lane = 0; lane < span_; lane += kLanes) {
        const Column column = ColumnOf(chunk, lane);
        for (int64_t i = lane; i < chunk.count; i += span_) {
          const Vector high = WeightAt(column, i).high;
          heavy_keys_.Add(lane, Formula::Heavy(c_, high));
          highest_.Raise(lane, high);
        }
      }
    }
    for (int r = 0; r < block_.count; ++r) {
      const auto sink = SinkOf(r);
      const double high = sink ? sink->High(shift_[r]) : 0;
      heavy_keys_[r] += plain::KeyBudget<ScalarMath>::Heavy(c_, high);
      highest_[r] = std::max(highest_[r], high);
    }
    heavy_keys_.FoldSum(width_);
    highest_.FoldMax(width_);
  }

  void Weigh() {
    for (int64_t lane = 0; lane < span_; lane += kLanes) {
      underflow_.Set(lane, Formula::Underflow(c_, shift_.At(lane)));
      if (c_.Has(kFp8Weights)) underflow_.Add(lane, Formula::Fp8Underflow(highest_.At(lane)));
    }
    const std::vector<ScoredChunk>& chunks = memory_.chunks;
    bool simple = HasNoSpecialCases();
    for (size_t n = 0; n < chunks.size(); ++n) {
      bool matters = false;
      for (int64_t lane = 0; lane < span_; lane += kLanes) {
        if (chunks[n].open) simple = simple && WeighSimpleColumn(chunks[n], lane);
        matters |= (chunks[n].open && simple) || WeighColumn(chunks[n], lane);
      }
      const Bytes next = n + 1 < chunks.size() ? chunks[n + 1].bytes : Bytes();
      if (matters) products_.Add(chunks[n].keys, tile_, error_tile_, next);
    }
    products_.Settle();
    unrounded_.FoldSum(width_);
    moved_.FoldSum(width_);
  }

  // Whether the open chunks need none of WeighColumn's special cases. No key dominates. Scores within 40 of zero and
  // at most 2^24 keys keep each weight above 2^-140, where WeightError adds only Rounding. With a small score error,
  // its error is then in Encode's range.
  bool HasNoSpecialCases() {
    bool simple = !c_.scoring.HasInputError() && !c_.Has(kDequant) && !c_.Has(kLowSums);
    for (int r = 0; r < block_.count; ++r)
      simple &= top_[r] == kInfinity && std::max(max_dot_[r], max_[r]) < 40 && keys_[r] <= 0x1p24;
    return simple;
  }

  // As WeighColumn, in two thirds of the instructions. Returns false, having added nothing, if a score's error is not
  // small. Small ones cannot make T too coarse.
  HWY_NOINLINE bool WeighSimpleColumn(const ScoredChunk& chunk, int64_t lane) {
    const Column column = ColumnOf(chunk, lane);
    const Vector keys = keys_.At(lane), underflow = underflow_.At(lane);
    Vector unrounded_sum = Of(0), moved = Of(0), largest_error = Of(0);
    double* weights = tile_;
    T* errors = error_tile_;
    for (int64_t i = lane, span = span_; i < column.chunk.count; i += span) {
      const Vector score = LoadDoubles(column.chunk.scores + i);
      const Vector score_error = Rule::LinearError(column.c.scoring, score, Size(column, i), Of(0), score, column.max);
      const Vector p = LoadDoubles(column.chunk.exponentials + i) * column.to_weight;
      const Vector high = TimesSmallExp(p, score_error), unrounded = Formula::Unrounded(p, high, keys, column.max);
      const Vector error = unrounded + Formula::Rounding(column.c, high, underflow);
      unrounded_sum = unrounded_sum + unrounded;
      moved = moved + error;
      largest_error = hn::Max(largest_error, score_error);
      StoreDoubles(p, weights + i);
      StoreDoubles(BlockProducts<T>::EncodeInRange(error), errors + i);
    }
    if (!hn::AllTrue(Doubles(), largest_error < Of(kSmallExponent))) return false;
    unrounded_.Add(lane, unrounded_sum);
    moved_.Add(lane, moved);
    all_errors_.Add(lane, moved);
    return true;
  }

  // Writes the weights and their errors for one vector of rows. Returns whether any of them matters.
  HWY_NOINLINE bool WeighColumn(const ScoredChunk& chunk, int64_t lane) {
    const Column column = ColumnOf(chunk, lane);
    const Vector keys = keys_.At(lane), underflow = underflow_.At(lane);
    const bool low_sums = c_.Has(kLowSums), dequant = c_.Has(kDequant);
    const auto growth = low_sums ? Formula::Growth(c_, keys, heavy_keys_.At(lane)) : Formula::SumGrowth{Of(0), Of(0)};
    // A weight that cannot reach this makes less than 1e-4 of the budget's floor.
    const Vector least_high = Of(low_sums ? 0x1p-316 : kLeastF32Error / 8);
    Vector unrounded_sum = Of(0), moved = Of(0), sum_errors = Of(0), largest_error = Of(0);
    double* weights = tile_;
    T* errors = error_tile_;
    for (int64_t i = lane, span = span_; i < column.chunk.count; i += span) {
      const Weight weight = WeightAt(column, i);
      const Vector unrounded = Formula::Unrounded(weight.p, weight.high, keys, column.merged_max);
      Vector error = Formula::WeightError(column.c, unrounded, weight.high, underflow);
      unrounded_sum = unrounded_sum + unrounded;
      moved = moved + error;
      if (dequant) {
        const Vector value_error = Formula::ValueError(column.c, weight.p, error);
        error = error + value_error;
        sum_errors = sum_errors + value_error;
      }
      if (low_sums) {
        const Vector sum_error = Formula::SumError(c_, weight.high, growth);
        error = error + sum_error;
        sum_errors = sum_errors + sum_error;
      }
      largest_error = hn::IfThenElse(weight.high > least_high, hn::Max(largest_error, weight.error), largest_error);
      StoreDoubles(hn::IfThenElseZero(weight.p > Of(kLeastWeight), weight.p), weights + i);
      StoreDoubles(hn::IfThenElseZero(weight.seen, BlockProducts<T>::Encode(error)), errors + i);
    }
    unrounded_.Add(lane, unrounded_sum);
    moved_.Add(lane, moved);
    all_errors_.Add(lane, moved + sum_errors);
    largest_error_.Raise(lane, largest_error);
    return !hn::AllTrue(Doubles(), moved + sum_errors < Of(kNegligibleError));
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
      const size_t index = block_.rows[r];
      ExpectedRow& row = expected_.rows[index];
      Classify(facts_[r], row);
      if (!row.live) continue;
      const RowSums sums = SumsOf(r);
      std::tie(row.max, row.keys, *expected_[kLse].Exact(index)) = std::tie(sums.max, sums.keys, sums.lse);
      const RowBudget budget(c_, sums);
      row.decided = budget.decided();
      *expected_[kLse].Budget(index) = budget.Lse();
      ExpectedOutput& out = expected_[kOut];
      const double left_out = keys_[r] * kNegligibleError * c_.limit;
      products_.WriteRow(r, budget, left_out, out.Exact(index), out.Budget(index));
      if (products_.walks())
        row.row_budget = budget.Length(LengthOf(out.Exact(index), out.width), static_cast<double>(out.width));
      max_score = std::max(max_score, max_dot_[r]);
    }
    return max_score;
  }

  const Attention& attention_;
  const Arithmetic c_;
  const Block& block_;
  Expected& expected_;
  const int64_t width_;  // The block's rows, rounded up to a power of two.
  const int64_t span_;   // The distance between vectors that hold the same rows.
  BlockMemory& memory_;
  BlockProducts<T> products_;
  // [key][row], for one chunk. The first holds its biases, and later its weights.
  double* const tile_;
  T* const error_tile_;
  const double size_underflow_, size_scale_;

  std::array<RowFacts, kBlockRows> facts_;
  PerRow query_error_, key_error_, highest_, keys_, max_, max_dot_, sum_, inverse_sum_, log_sum_, shift_, underflow_,
      heavy_keys_, unrounded_, moved_;
  PerRow reach_;          // Of ALiBi.
  PerRow top_;            // The dominant key's score, or infinity.
  PerRow all_errors_;     // As `moved_`, with the errors of `dequant` and `low-sums`.
  PerRow largest_error_;  // Among the scores of keys that matter.
};

}  // namespace

double ExpectBlockImpl(const Attention& attention, const Arithmetic& arithmetic, const Block& block, bool row_budgets,
                       Expected& expected) {
  constexpr int64_t kLongestF32Dot = 1024;  // Its slack is 2^-14.
  const auto width = static_cast<int64_t>(std::bit_ceil(static_cast<unsigned>(block.count)));
  // Only a linear rule keeps the slack of a size that was rounded up as small as it was.
  if (arithmetic.scoring.IsLinear() && width >= kLanesOf<float> && attention.head_dim() <= kLongestF32Dot) {
    if (const auto max_score = BlockOracle<float>(attention, arithmetic, block, width, row_budgets, expected).Run())
      return *max_score;
  }
  return *BlockOracle<double>(attention, arithmetic, block, width, row_budgets, expected).Run();
}

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnfuzz {

HWY_EXPORT(ExpectBlockImpl);

double ExpectBlock(const Attention& attention, const Arithmetic& arithmetic, const Block& block, HeadFacts head,
                   Expected& expected) {
  if (head.tame) return HWY_DYNAMIC_DISPATCH(ExpectBlockImpl)(attention, arithmetic, block, head.row_budgets, expected);
  for (int r = 0; r < block.count; ++r) InspectRow(attention, false, expected.rows[block.rows[r]]);
  return 0;
}

BlockMemory& ThreadBlockMemory() {
  thread_local BlockMemory memory;
  return memory;
}

void TrimBlockMemory() { ThreadBlockMemory().scored.Trim(); }

}  // namespace attnfuzz
#endif
