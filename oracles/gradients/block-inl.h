// The f64 oracle's backward pass on a block of rows, for one SIMD target.
//
// It goes through the block's keys twice, a chunk at a time. The first sweep computes P and dP, which it keeps, and
// adds to dV. The second makes dS of them, and adds to dQ and dK. A chunk's matrices lie as [key][row], rows in the
// lanes.
#if defined(ATTNFUZZ_ORACLES_GRADIENTS_BLOCK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNFUZZ_ORACLES_GRADIENTS_BLOCK_INL_H_
#undef ATTNFUZZ_ORACLES_GRADIENTS_BLOCK_INL_H_
#else
#define ATTNFUZZ_ORACLES_GRADIENTS_BLOCK_INL_H_
#endif

#include <hwy/highway.h>

#include <numeric>

#include "oracles/block_math-inl.h"
#include "oracles/gradients/backward.h"
#include "oracles/gradients/memory.h"
#include "oracles/gradients/products-inl.h"

HWY_BEFORE_NAMESPACE();
#define ATTNFUZZ_BUDGET_TARGET HWY_NAMESPACE
#include "oracles/budget.h"
#define ATTNFUZZ_GRADIENT_TARGET HWY_NAMESPACE
#include "oracles/gradients/budget.h"

namespace attnfuzz::HWY_NAMESPACE {

// The budget's products are in f32 where no input is larger than this. Scaled, the errors that matter are then normal
// numbers, and no sum of them overflows. Lighter ones make 2^-30 of a budget's floor.
inline constexpr double kLargestF32Input = 0x1p10, kF32TermScale = 0x1p40, kLeastF32Term = 0x1p-160;

// What turns a sum of products in T into an upper bound of the true one, if it was added up in so many calls.
template <typename T>
double SumFactor(int64_t calls) {
  return std::is_same_v<T, float> ? (1 + static_cast<double>(calls + kChunkKeys + 4) * 0x1p-24) / kF32TermScale : 1;
}

template <typename T>
constexpr int64_t SumPitch(int64_t channels) {
  return RoundUp(channels, kLanesOf<T>);
}

// What a block adds to for each key: dK or dV, [key][SumPitch].
template <typename T>
struct KeySums {
  Triple<T> sums;
  Line* lines;        // This pass adds to these,
  const Line* known;  // and the earlier ones have completed these.
};

template <typename T>
class BlockGradients {
 public:
  BlockGradients(Backward& backward, const Pass& pass, const Block& block, const std::array<KeySums<T>, 2>& key_sums)
      : backward_(backward),
        a_(backward.attention),
        c_(backward.c),
        pass_(pass),
        block_(block),
        dk_(key_sums[0]),
        dv_(key_sums[1]),
        width_(RoundUp(block.count, kLanesOf<T>)),
        term_size_((c_.scoring.IsLinear() ? 4 : 6) * kLanes),
        memory_(ThreadGradientMemory()),
        q_(Take(memory_.q, block.count * SumPitch<T>(a_.head_dim()))),
        dout_(Take(memory_.dout, block.count * SumPitch<T>(a_.v_dim()))),
        q_columns_(Take(memory_.q_columns, a_.head_dim() * width_)),
        dout_columns_(Take(memory_.dout_columns, a_.v_dim() * width_)),
        keys_(Take(memory_.rows, kChunkKeys * Pitch(std::max(a_.head_dim(), a_.v_dim())))),
        weights_(memory_.weights.Take<T>(kChunkKeys * width_)),
        dq_(memory_.dq.Zeros<T>(a_.head_dim() * width_)) {}

  void Run() {
    LoadRows();
    memory_.keys.Plan(a_, block_, backward_.forward);
    int64_t keys = 0;
    for (const KeyRange chunk : memory_.keys.chunks()) keys += chunk.end - chunk.begin;
    double* const terms = memory_.terms.Take<double>(keys * width_ / kLanes * term_size_);
    memory_.chunks.clear();
    double* next = terms;
    for (const KeyRange chunk : memory_.keys.chunks())
      if (Weigh(chunk, next)) memory_.chunks.push_back(chunk);
    Settle();
    next = terms;
    for (const KeyRange chunk : memory_.chunks) Differentiate(chunk, next);
    WriteRows();
  }

 private:
  using Formula = TermBudget<VectorMath>;
  static constexpr bool kRounded = std::is_same_v<T, float>;

  struct Input {
    double* values;
    T* magnitudes;
  };

  static Input Take(InputBuffer& buffer, int64_t count) {
    return {buffer.values.Take<double>(count), buffer.magnitudes.Take<T>(count)};
  }

  // Completes an input whose rows have their values, and transposes it.
  void Spread(const Input& rows, const Input& columns, int64_t channels) const {
    const int64_t pitch = SumPitch<T>(channels);
    std::fill_n(columns.values, channels * width_, 0);
    for (int r = 0; r < block_.count; ++r) {
      std::fill(rows.values + r * pitch + channels, rows.values + (r + 1) * pitch, 0);
      for (int64_t d = 0; d < channels; ++d) columns.values[d * width_ + r] = rows.values[r * pitch + d];
    }
    for (const auto& [input, count] : {std::pair(rows, block_.count * pitch), std::pair(columns, channels * width_)})
      for (int64_t i = 0; i < count; i += kLanes)
        StoreDoubles(hn::Abs(LoadDoubles(input.values + i)), input.magnitudes + i);
  }

  void LoadRows() {
    for (int r = 0; r < block_.count; ++r) {
      rows_[r] = backward_.Begin(block_.rows[r], q_.values + r * SumPitch<T>(a_.head_dim()),
                                 dout_.values + r * SumPitch<T>(a_.v_dim()));
    }
    Spread(q_, q_columns_, a_.head_dim());
    Spread(dout_, dout_columns_, a_.v_dim());
    for (int64_t r = 0; r < width_; ++r) {
      const BackwardRow& row = rows_[r];
      std::tie(max_[r], lse_[r], lse_budget_[r]) = std::tie(row.softmax.max, row.softmax.lse, row.softmax.lse_budget);
      std::tie(key_count_[r], query_error_[r], key_error_[r]) = std::tie(row.keys, row.query_error, row.key_error);
      moved_[r] = delta_error_[r] = highest_[r] = tally_[r] = total_[r] = 0;
    }
  }

  // The products of a chunk's rows of K or V with the block's columns.
  void Dots(const Tensor& tensor, KeyRange chunk, const Input& columns, double* dots, T* sizes) const {
    const int64_t channels = tensor.shape[3], count = chunk.end - chunk.begin;
    Widen(tensor, {}, block_.batch, block_.kv_head, chunk, keys_.values, keys_.magnitudes);
    MultiplyInto<double>({{keys_.values, Pitch(channels), 1}, columns.values, dots, count, channels, width_, false});
    MultiplyInto<T>(
        {{keys_.magnitudes, Pitch(channels), 1}, columns.magnitudes, sizes, count, channels, width_, false});
  }

  // What turns the sum of so many products of magnitudes into an upper bound, apart from underflow.
  static double SizeFactor(int64_t channels) { return kRounded ? 1 + static_cast<double>(channels + 2) * 0x1p-24 : 1; }

  // Returns false if no row sees any of the keys.
  bool Weigh(KeyRange chunk, double*& terms) {
    const int64_t count = chunk.end - chunk.begin, size = kChunkKeys * width_;
    double *bias = memory_.bias.Take<double>(size), *dots = memory_.dots.Take<double>(size),
           *dp = memory_.dp.Take<double>(size);
    T *sizes = memory_.sizes.Take<T>(size), *dp_sizes = memory_.dp_sizes.Take<T>(size);
    const bool open = memory_.keys.IsOpen(chunk);
    if (!open && !memory_.keys.FillBias(chunk, width_, count * width_, bias, facts_.data())) return false;
    Dots(a_.v, chunk, dout_columns_, dp, dp_sizes);
    Dots(a_.k, chunk, q_columns_, dots, sizes);

    const GradientArithmetic c = c_;
    const Vector scale = Of(c.scoring.scale), size_scale = Of(std::fabs(c.scoring.scale) * SizeFactor(a_.head_dim()));
    const Vector dp_scale = Of(SizeFactor(a_.v_dim()));
    for (int64_t key = 0; key < count; ++key) {
      const T* magnitudes = keys_.magnitudes + key * Pitch(a_.head_dim());
      const Vector key_sum =
          Of(c.scoring.HasInputError() ? std::accumulate(magnitudes, magnitudes + a_.head_dim(), 0.0) : 0);
      for (int64_t lane = 0, i = key * width_; lane < width_; lane += kLanes, i += kLanes, terms += term_size_) {
        const Formula::Term term = Formula::Weigh(
            c,
            {LoadDoubles(dots + i) * scale, LoadDoubles(sizes + i) * size_scale,
             hn::MulAdd(key_error_.At(lane), key_sum, query_error_.At(lane)), open ? Of(0) : LoadDoubles(bias + i),
             LoadDoubles(dp + i), LoadDoubles(dp_sizes + i) * dp_scale},
            {max_.At(lane), lse_.At(lane), lse_budget_.At(lane)});
        moved_.Add(lane, term.p.error);
        delta_error_.Add(lane, Formula::DeltaError(term, key_count_.At(lane)));
        Store(term.p, terms);
        Store(term.dp, terms + 2 * kLanes);
        if (!c.scoring.IsLinear()) Store(term.slope, terms + 4 * kLanes);
        line_[lane / kLanes] = term.p;
      }
      if (backward_.wanted[kDv]) TakeKey(dv_, chunk, key);
    }
    if (backward_.wanted[kDv]) AddToKeys(dv_, chunk, dout_, a_.v_dim());
    return true;
  }

  static HWY_INLINE void Store(const Formula::Bounded& bounded, double* to) {
    StoreDoubles(bounded.value, to);
    StoreDoubles(bounded.error, to + kLanes);
  }
  static HWY_INLINE Formula::Bounded Load(const double* from) {
    return {LoadDoubles(from), LoadDoubles(from + kLanes)};
  }

  static HWY_INLINE Vector Encode(Vector x) {
    return kRounded ? hn::IfThenElseZero(x > Of(kLeastF32Term), x * Of(kF32TermScale)) : x;
  }
  static HWY_INLINE Vector Count(hn::Mask<Doubles> mask) { return hn::IfThenElseZero(mask, Of(1)); }

  // Pass::Take for the weights of one key, which lie in `line_`. It puts them into `weights_`.
  HWY_INLINE void TakeKey(const KeySums<T>& to, KeyRange chunk, int64_t key) {
    Line& line = to.lines[chunk.begin + key];
    const Line& known = to.known[chunk.begin + key];
    const Vector threshold = Of(pass_.counts ? 0 : known.HeavyAbove(c_));
    const bool grows = pass_.sums && !pass_.counts;
    const auto growth = grows ? known.Growth(c_) : plain::KeyBudget<ScalarMath>::SumGrowth{0, 0};
    Vector tally = Of(0), total = Of(0);
    for (int64_t lane = 0, i = key * width_; lane < width_; lane += kLanes, i += kLanes) {
      const Formula::Bounded weight = line_[lane / kLanes];
      const Vector top = weight.Top();
      tally = tally + Count(top > threshold);
      total = total + top;
      const Vector factor = hn::IfThenElse(top > threshold, Of(growth.heavy), Of(growth.light));
      StoreDoubles(weight.value, weights_.exact + i);
      StoreDoubles(Encode(grows ? hn::MulAdd(top, factor, weight.error) : weight.error), weights_.errors + i);
      StoreDoubles(Encode(top), weights_.tops + i);
    }
    if (pass_.counts) line.total += SumOf(total);
    if (!grows) (pass_.counts ? line.terms : line.heavy) += SumOf(tally);
  }

  void AddToKeys(const KeySums<T>& to, KeyRange chunk, const Input& input, int64_t channels) const {
    if (!pass_.sums) return;
    const int64_t pitch = SumPitch<T>(channels), count = chunk.end - chunk.begin;
    const Triple<T> sums = to.sums + chunk.begin * pitch;
    MultiplyInto<double>({{weights_.exact, width_, 1}, input.values, sums.exact, count, block_.count, pitch, true});
    MultiplyInto<T>({{weights_.errors, width_, 1}, input.magnitudes, sums.errors, count, block_.count, pitch, true});
    MultiplyInto<T>({{weights_.tops, width_, 1}, input.magnitudes, sums.tops, count, block_.count, pitch, true});
  }

  void Settle() {
    for (int64_t r = 0; r < width_; ++r) {
      BackwardRow& row = rows_[r];
      std::tie(row.moved, row.delta_error) = std::tie(moved_[r], delta_error_[r]);
      if (r < block_.count) backward_.Settle(block_.rows[r], pass_, row);
      std::tie(delta_[r], delta_error_[r]) = std::tie(row.delta.value, row.delta.error);
      const Line line = r < block_.count && !pass_.counts ? backward_.LineOf(block_.rows[r]) : Line();
      threshold_[r] = line.HeavyAbove(c_);
      if (pass_.sums && !pass_.counts)
        std::tie(heavy_[r], light_[r]) = std::pair(line.Growth(c_).heavy, line.Growth(c_).light);
    }
  }

  void Differentiate(KeyRange chunk, double*& terms) {
    const GradientArithmetic c = c_;
    const int64_t count = chunk.end - chunk.begin;
    for (int64_t key = 0; key < count; ++key) {
      for (int64_t lane = 0; lane < width_; lane += kLanes, terms += term_size_) {
        const Formula::Term term{Load(terms), Load(terms + 2 * kLanes), Load(terms + term_size_ - 2 * kLanes)};
        const Formula::Bounded dbias = Formula::Bias(term, {delta_.At(lane), delta_error_.At(lane)});
        const Formula::Bounded ds = line_[lane / kLanes] = Formula::Dot(c, term, dbias);
        highest_.Raise(lane, dbias.Top());
        tally_.Add(lane, Count(ds.Top() > threshold_.At(lane)));
        total_.Add(lane, ds.Top());
        if (!pass_.counts) Store(ds, terms);
      }
      TakeKey(dk_, chunk, key);
    }
    if (backward_.wanted[kDk]) AddToKeys(dk_, chunk, q_, a_.head_dim());
    if (!pass_.sums || !backward_.wanted[kDq]) return;
    if (!pass_.counts) GrowByRow(terms - count * width_ / kLanes * term_size_, count);
    const int64_t channels = a_.head_dim(), pitch = Pitch(channels);
    Widen(a_.k, {}, block_.batch, block_.kv_head, chunk, keys_.values, keys_.magnitudes);
    MultiplyInto<double>({{keys_.values, 1, pitch}, weights_.exact, dq_.exact, channels, count, width_, true});
    MultiplyInto<T>({{keys_.magnitudes, 1, pitch}, weights_.errors, dq_.errors, channels, count, width_, true});
    MultiplyInto<T>({{keys_.magnitudes, 1, pitch}, weights_.tops, dq_.tops, channels, count, width_, true});
  }

  // Under `low-sums`, the errors of dS grow in another way along a row than along a key.
  void GrowByRow(const double* ds, int64_t keys) {
    for (int64_t i = 0; i < keys * width_; i += kLanes, ds += term_size_) {
      const Formula::Bounded weight = Load(ds);
      const int64_t lane = i % width_;
      const Vector factor = hn::IfThenElse(weight.Top() > threshold_.At(lane), heavy_.At(lane), light_.At(lane));
      StoreDoubles(Encode(hn::MulAdd(weight.Top(), factor, weight.error)), weights_.errors + i);
    }
  }

  void WriteRows() {
    const double factor = SumFactor<T>(std::ssize(memory_.chunks));
    for (int r = 0; r < block_.count; ++r) {
      const size_t index = block_.rows[r];
      Line& line = backward_.LineOf(index);
      if (pass_.counts) line = {line.terms + tally_[r], line.total + total_[r]};
      if (pass_.weighs) line.heavy += tally_[r];
      rows_[r].highest = std::max(rows_[r].highest, highest_[r]);
      backward_.End(index, rows_[r]);
      if (!pass_.sums || !backward_.wanted[kDq]) continue;
      const ExpectedRow& at = backward_.forward.rows[index];
      const LineBudget formula = backward_.BudgetOf(kDq, at.batch, line);
      const auto [exact, budget] = backward_.RowOf(kDq, at.batch, at.head, at.query);
      for (int64_t d = 0, i = r; d < a_.head_dim(); ++d, i += width_) {
        exact[d] = dq_.exact[i];
        budget[d] = formula.Of(dq_.exact[i], factor * dq_.errors[i], factor * dq_.tops[i]);
      }
    }
  }

  Backward& backward_;
  const Attention& a_;
  const GradientArithmetic& c_;
  const Pass pass_;
  const Block& block_;
  const KeySums<T> dk_, dv_;
  const int64_t width_;      // The block's rows, rounded up to whole vectors of T.
  const int64_t term_size_;  // The doubles that are kept of one vector of terms.
  GradientMemory& memory_;
  const Input q_, dout_;                  // [row][SumPitch]
  const Input q_columns_, dout_columns_;  // [channel][row]
  const Input keys_;                      // A chunk of K or V, [key][Pitch].
  const Triple<T> weights_;               // A chunk of P or dS.
  const Triple<T> dq_;                    // [channel][row]

  std::array<BackwardRow, kBlockRows> rows_;
  std::array<RowFacts, kBlockRows> facts_;
  Formula::Bounded line_[kBlockRows / kLanes];
  PerRow max_, lse_, lse_budget_, key_count_, query_error_, key_error_, moved_, delta_, delta_error_, highest_;
  PerRow threshold_, tally_, total_, heavy_, light_;  // For the lines of dQ.
};

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
