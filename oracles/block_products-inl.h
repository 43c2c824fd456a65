// A block's four products: Q.K and the weights times V in f64, and the budget's |Q|.|K| and errors times |V| in T.
// Where T is f32, every result that leaves this class has been rounded up.
#if defined(ATTNFUZZ_ORACLES_BLOCK_PRODUCTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNFUZZ_ORACLES_BLOCK_PRODUCTS_INL_H_
#undef ATTNFUZZ_ORACLES_BLOCK_PRODUCTS_INL_H_
#else
#define ATTNFUZZ_ORACLES_BLOCK_PRODUCTS_INL_H_
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "oracles/block_memory.h"
#include "oracles/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnfuzz::HWY_NAMESPACE {

// Weight errors matter from 2^-172, where the largest value makes 2^-15 of a key's part of the budget's floor. Scaled
// by 2^92 they and their products with V are normal f32 numbers, as long as they add up to no more than 8.
inline constexpr double kLeastF32Error = 0x1p-172, kF32ErrorScale = 0x1p92, kMostF32Error = 8;

template <typename T>
class BlockProducts {
 public:
  static constexpr bool kRounded = std::is_same_v<T, float>;

  BlockProducts(const Attention& attention, const Block& block, int64_t width, bool walks, BlockMemory& memory)
      : attention_(attention),
        block_(block),
        width_(width),
        narrow_(width < kLanes),
        walks_(walks),
        head_dim_(attention.head_dim()),
        v_dim_(attention.v_dim()),
        k_pitch_(Pitch(head_dim_)),
        v_pitch_(Pitch(v_dim_)),
        q_(Zeros<double>(memory.q, width * k_pitch_)),
        q_abs_(Zeros<T>(memory.q_abs, width * k_pitch_)),
        rows_(memory.rows.Take<double>(kChunkKeys * std::max(k_pitch_, v_pitch_))),
        rows_abs_(memory.rows_abs.Take<T>(kChunkKeys * std::max(k_pitch_, v_pitch_))),
        out_(Zeros<double>(memory.out, width * v_pitch_)),
        spread_(Zeros<double>(memory.spread, width * v_pitch_)),
        partial_spread_(Zeros<T>(memory.partial_spread, kRounded ? width * v_pitch_ : 0)) {}

  void SetQuery(int64_t row, const double* query) {
    SetRow(row, q_, [&](int64_t d) { return query[d]; });
    SetRow(row, q_abs_, [&](int64_t d) { return static_cast<T>(std::fabs(query[d])); });
  }

  // Writes [key][row] for a chunk's keys, and anything up to the next multiple of kPadding. Neither is scaled yet.
  // If given, `key_sums` gets the sum of each key's |k| in the same layout. `ahead` is prefetched.
  void Dots(KeyRange chunk, double* dots, T* sizes, double* key_sums, Bytes ahead) {
    const int64_t step = narrow_ ? kPadding : kChunkKeys;
    for (int64_t key = chunk.begin; key < chunk.end; key += step) {
      const int64_t keys = std::min(step, chunk.end - key), padded = RoundUp(keys, kPadding);
      const int64_t at = (key - chunk.begin) * width_;
      Widen(attention_.k, attention_.k_scales, block_.batch, block_.kv_head, {key, key + keys}, rows_, rows_abs_);
      std::fill(rows_ + keys * k_pitch_, rows_ + padded * k_pitch_, 0);  // Leftovers could be slow subnormals.
      std::fill(rows_abs_ + keys * k_pitch_, rows_abs_ + padded * k_pitch_, 0);
      if (key_sums != nullptr) SumKeys(padded, key_sums + at);
      if (!narrow_) {
        const auto [first, second] = Shares(ahead, key - chunk.begin, keys);
        Multiply<false>(rows_abs_, k_pitch_, Packed(q_abs_), keys, head_dim_, width_, sizes + at, first);
        Multiply<false>(rows_, k_pitch_, Packed(q_), keys, head_dim_, width_, dots + at, second);
      } else if constexpr (!kRounded) {
        NarrowDots(rows_, q_, keys, head_dim_, width_, dots + at);
        NarrowDots(rows_abs_, q_abs_, keys, head_dim_, width_, sizes + at);
      }
    }
  }

  // The true size is at most (stored size + SizeUnderflow) x (1 + SizeSlack). A code times its scale is rounded too.
  double SizeSlack() const {
    return kRounded ? static_cast<double>(head_dim_ + (attention_.k_scales ? 4 : 2)) * 0x1p-24 : 0;
  }
  double SizeUnderflow() const { return kRounded ? static_cast<double>(head_dim_) * 0x1p-149 : 0; }

  // A visible key's weight error as Add takes it.
  static HWY_INLINE Vector Encode(Vector error) {
    const Doubles d;
    if constexpr (!kRounded) return hn::Max(error, hn::Set(d, 0x1p-500));  // Its products with V stay normal.
    return EncodeInRange(hn::Min(hn::Max(error, hn::Set(d, kLeastF32Error)), hn::Set(d, kMostF32Error)));
  }
  static HWY_INLINE Vector EncodeInRange(Vector error) {
    return kRounded ? error * hn::Set(Doubles(), kF32ErrorScale) : error;
  }

  // Adds a chunk's part of the output and of the spread. The weights and errors are [key][row].
  void Add(KeyRange chunk, const double* weights, const T* errors, Bytes ahead) {
    const int64_t step = narrow_ ? kPadding : kChunkKeys;
    for (int64_t key = chunk.begin; key < chunk.end; key += step) {
      const int64_t keys = std::min(step, chunk.end - key), at = (key - chunk.begin) * width_;
      Widen(attention_.v, attention_.v_scales, block_.batch, block_.kv_head, {key, key + keys}, rows_, rows_abs_);
      if (walks_) AddWalks(errors + at, keys);
      if (!narrow_) {
        const auto [first, second] = Shares(ahead, key - chunk.begin, keys);
        Multiply<true>(rows_abs_, v_pitch_, Unpacked(errors + at), v_dim_, keys, width_, SpreadInT(), first);
        Multiply<true>(rows_, v_pitch_, Unpacked(weights + at), v_dim_, keys, width_, out_, second);
      } else if constexpr (!kRounded) {
        NarrowSums(rows_, weights + at, keys, v_dim_, width_, out_);
        NarrowSums(rows_abs_, errors + at, keys, v_dim_, width_, spread_);
      }
    }
    if (++partial_chunks_ == kChunksInF32) Settle();
  }

  // Must follow the last Add.
  void Settle() {
    partial_chunks_ = 0;
    if constexpr (kRounded) {
      const Vector factor = hn::Set(Doubles(), (1 + (kChunksInF32 * kChunkKeys + 4) * 0x1p-24) / kF32ErrorScale);
      for (int64_t i = 0; i < v_dim_ * width_; i += kLanes) {
        StoreDoubles(hn::MulAdd(LoadDoubles(partial_spread_ + i), factor, LoadDoubles(spread_ + i)), spread_ + i);
      }
      std::fill_n(partial_spread_, width_ * v_pitch_, 0);
    }
  }

  bool walks() const { return walks_; }

  // RowSums::walk, if `walks`.
  double Walk(int64_t row) const {
    return kRounded ? walk_[row] * ((1 + 0x1p-22) / (kF32ErrorScale * kF32ErrorScale)) : walk_[row];
  }

  // `lost` is added to every spread.
  void WriteRow(int64_t row, const RowBudget& row_budget, double lost, double* HWY_RESTRICT out,
                double* HWY_RESTRICT budget) const {
    const int64_t first = narrow_ ? row * v_pitch_ : row, step = narrow_ ? 1 : width_;
    const double *outs = out_ + first, *spreads = spread_ + first;
    for (int64_t d = 0, count = v_dim_; d < count; ++d) {
      out[d] = outs[d * step];
      budget[d] = spreads[d * step];
    }
    const RowBudget formula = row_budget;
    ATTNFUZZ_SHORT_LOOP
    for (int64_t d = 0; d < v_dim_; ++d) budget[d] = formula.Out(out[d], budget[d] + lost);
  }

 private:
  static constexpr int kChunksInF32 = 8;

  template <typename U>
  static U* Zeros(Buffer& buffer, int64_t count) {
    U* values = buffer.Take<U>(count);
    std::fill_n(values, count, 0);
    return values;
  }

  // Divides a chunk's prefetching among its products by their cost, the one in T first. Returns the shares for some of
  // its keys.
  static std::pair<Bytes, Bytes> Shares(Bytes ahead, int64_t first_key, int64_t keys) {
    const size_t per_key = ahead.size() / kChunkKeys;
    const Bytes share = ahead.subspan(first_key * per_key, keys * per_key);
    return {share.subspan(0, share.size() / 3), share.subspan(share.size() / 3)};
  }

  template <typename U>
  Panels<U> Packed(const U* data) const {
    return {data, PanelWidth<U>(width_), PanelWidth<U>(width_) * head_dim_};
  }
  template <typename U>
  Panels<U> Unpacked(const U* data) const {
    return {data, width_, PanelWidth<U>(width_)};
  }

  template <typename U, typename Element>
  HWY_INLINE void SetRow(int64_t row, U* q, Element element) const {
    const int64_t step = narrow_ ? 1 : PanelWidth<U>(width_), column = row & (step - 1);
    q += narrow_ ? row * k_pitch_ : (row - column) * head_dim_ + column;
    for (int64_t d = 0, count = head_dim_; d < count; ++d) q[d * step] = element(d);
  }

  T* SpreadInT() const {
    if constexpr (kRounded) {
      return partial_spread_;
    } else {
      return spread_;
    }
  }

  // For the keys whose V has just been widened.
  void AddWalks(const T* errors, int64_t keys) {
    constexpr double kLeastError = 0x1p-300;  // Its square times V's stays normal.
    double squares[kChunkKeys];
    for (int64_t key = 0; key < keys; ++key) {
      Vector sum = hn::Zero(Doubles());
      for (int64_t d = 0; d < v_dim_; d += kLanes) {
        const Vector value = LoadDoubles(rows_ + key * v_pitch_ + d);
        sum = hn::MulAdd(value, value, sum);
      }
      squares[key] = SumOf(sum);
    }
    for (int64_t row = 0; narrow_ && row < width_; ++row) {
      for (int64_t key = 0; key < keys; ++key) {
        const double error = std::max<double>(errors[key * width_ + row], kLeastError);
        walk_[row] += error * error * squares[key];
      }
    }
    for (int64_t row = 0; !narrow_ && row < width_; row += kLanes) {
      Vector walk = LoadDoubles(walk_ + row);
      for (int64_t key = 0; key < keys; ++key) {
        const Vector error = hn::Max(LoadDoubles(errors + key * width_ + row), hn::Set(Doubles(), kLeastError));
        walk = hn::MulAdd(error * error, hn::Set(Doubles(), squares[key]), walk);
      }
      StoreDoubles(walk, walk_ + row);
    }
  }

  void SumKeys(int64_t keys, double* key_sums) const {
    for (int64_t key = 0; key < keys; ++key) {
      Vector sum = hn::Zero(Doubles());
      for (int64_t d = 0; d < head_dim_; d += kLanes) sum = sum + hn::Abs(LoadDoubles(rows_ + key * k_pitch_ + d));
      std::fill_n(key_sums + key * width_, width_, SumOf(sum));
    }
  }

  const Attention& attention_;
  const Block& block_;
  const int64_t width_;
  const bool narrow_, walks_;
  const int64_t head_dim_, v_dim_, k_pitch_, v_pitch_;
  // Q, the output and the spread are [row][channel] in a narrow block. In a wide one they are [channel][row], and Q is
  // packed panel by panel.
  double* const q_;
  T* const q_abs_;
  double* const rows_;  // Of K or V.
  T* const rows_abs_;
  double* const out_;
  double* const spread_;
  T* const partial_spread_;
  int partial_chunks_ = 0;
  double walk_[kBlockRows] = {};
};

}  // namespace attnfuzz::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
