// A case is a recipe for a call: plain data to save, compare and shrink. The defaults are the simplest case.
// field_table.cc names every member for text, domains and the search. docs/cases.md says what each means.
#pragma once

#include <cstdint>
#include <vector>

#include "cases/call.h"

namespace attnfuzz {

// How Q and K are filled, named after the scores that result.
enum class Scores : int32_t {
  kNormal,
  kConstant,
  kNeedleFirst,
  kNeedleLast,
  kNeedleAt,        // At the key `needle`.
  kNeedleDiagonal,  // A needle of its own for each query.
  kNeedleEdges,     // Likewise, next to tile edges.
  kNeedleRandom,
  kRampUp,
  kRampDown,
  kTwoLevel,
  kSink,  // Key 0 takes most of the weight, but not all.
  kNegative,
  kOffset,
  kOutlier,
  kUniform,        // [0, 1)
  kUniformSigned,  // [-1, 1]
  kUniformWide,    // [-15, 15]
  kNeedlePairs,    // Two needles of equal score for each query. On one alone, dQ and dK are all but zero.
};

enum class Values : int32_t {
  kNormal,
  kOneHot,  // By key, and marked by head and batch.
  kConstant,
  kLargeMean,
  kByLevel,  // The sign follows the key's level under Scores::kTwoLevel.
  kUniform,
  kUniformSigned,
  kUniformWide,
  // Large, and the second half of each sequence has the keys of the first with the opposite values. All cancels but a
  // one at each end, so even an output of 16 bits shows how sums in f32 were rounded. An answer of 0 would show that of
  // f64 too.
  kMirrored,
};

// The gradient of the output.
enum class Dout : int32_t {
  kNormal,
  kOnes,
  kFirstRow,  // Normal in one row of each head, and zero in the others.
  kLastRow,
  kEdgeRow,  // At a tile's edge.
  kOneHot,   // By query, and marked by head and batch.
};

enum class NanQuery : int32_t { kNone, kOne, kAll };

enum class MaskKind : int32_t { kNone, kBool, kAdditive };
enum class MaskType : int32_t { kSame /* As Q. */, kF32, kF16 };
enum class MaskHidden : int32_t { kInfinity, kMinus1e4, kLowest };

enum class MaskPattern : int32_t {
  kOpen,  // Hides nothing.
  kRandom,
  kSparse,  // About three keys a row.
  kCausal,  // Top left.
  kBand,    // mask_size keys on either side of the diagonal.
  kHideLast,
  kHideFirst,  // mask_size keys at that end.
  kDocuments,  // Diagonal squares of mask_size tokens.
  kHiddenRow,  // The first row sees nothing.
  kChain,      // The last q_len keys are a draft: a query sees all before them, and of them itself and those before.
  kTree,       // Likewise, but only itself and its ancestors in a tree that all sequences and heads share.
  kBias,       // Additive only: finite noise.
  kConstant,   // Additive only: 100.642 everywhere.
};

enum class Alibi : int32_t { kNone, kUsual, kUnequal, kPerSequence };

// Where the sinks lie from the LSE of a typical row. All but the last are exact in f16 and bf16, as a model's are.
enum class Sinks : int32_t { kNone, kNear, kAbove, kBelow, kPrecise /* Near. */ };

enum class KeyLists : int32_t { kNone, kFull, kMixed /* Full, short and empty ones. */ };

// How the scales are chosen, named after the codes that result.
enum class Codes : int32_t {
  kFull,     // As usual: the largest magnitude of each scale gets the largest code.
  kVaried,   // Each scale is larger by a factor of its own.
  kSmall,    // Subnormal codes, or the few next to zero.
  kClipped,  // Many lie at the ends of the range, and an append must saturate.
};

// Where the first element of a case lies in its recording.
struct Origin {
  int64_t batch = 0, head = 0, query = 0, key = 0, channel = 0;
  bool operator==(const Origin&) const = default;
};

struct Case {
  DType dtype = DType::kF32;
  int64_t batch = 1, q_heads = 1, kv_heads = 1, q_len = 1, kv_len = 1, head_dim = 1;
  Options options;
  int64_t seed = 0;  // Below 2^53.

  int64_t v_dim = -1;                    // -1: as head_dim.
  std::vector<int64_t> q_lens, kv_lens;  // Per sequence, the longest being q_len and kv_len. Empty where all are equal.

  MaskKind mask = MaskKind::kNone;
  MaskType mask_dtype = MaskType::kSame;
  MaskPattern mask_pattern = MaskPattern::kOpen;
  int64_t mask_size = 1;
  MaskHidden mask_hidden = MaskHidden::kInfinity;
  int64_t mask_broadcast = 0;  // Bit n is set if axis n of [B, H, Sq, Sk] is broadcast.

  int64_t block_q = 128, block_k = 128;
  double sparsity = 0;      // The share of each row's key blocks that is dropped.
  int64_t edge_blocks = 0;  // This many blocks along each edge are always kept.

  KeyLists indices = KeyLists::kNone;
  int64_t top_k = 1;  // The room in each list.
  Alibi alibi = Alibi::kNone;
  Sinks sinks = Sinks::kNone;

  Encoded kv_dtype = Encoded::kNo, q_dtype = Encoded::kNo;  // Q is e4m3 or e5m2, if it is encoded.
  ScalesPer scales_per = ScalesPer::kTensor;
  Codes codes = Codes::kFull;

  Scores scores = Scores::kNormal;
  int64_t score_gain = 0;  // The scores are multiplied by 2^score_gain.
  int64_t needle = 0;
  Values values = Values::kNormal;
  int64_t value_gain = 0;
  NanQuery nan_q = NanQuery::kNone;

  bool backward = false;
  Dout dout = Dout::kNormal;
  int64_t dout_gain = 0;

  uint64_t recording = 0;  // If set, the hash of the recording that the tensors come from.
  Origin origin;

  Storage storage;
  Params params;
  std::vector<int64_t> steps;  // The cache form: token counts of the earlier appends, each run and judged in turn.
  std::vector<Case> before;    // Calls that run first in the same worker, unjudged.

  bool IsQuantized() const { return kv_dtype != Encoded::kNo; }
  int64_t VDim() const { return v_dim < 0 ? head_dim : v_dim; }
  int64_t QLen(int64_t b) const { return q_lens.empty() ? q_len : q_lens[b]; }
  int64_t KvLen(int64_t b) const { return kv_lens.empty() ? kv_len : kv_lens[b]; }
  // Whether more than the causal rule depends on where the queries sit among the keys.
  bool UsesPositions() const { return options.HasWindow() || options.chunk > 0 || alibi != Alibi::kNone; }
  bool operator==(const Case&) const = default;
};

// Makes the fields agree with each other, as after a mutation: resets those that do not apply, fits the lists to the
// sizes, and makes kv_heads divide q_heads. Two cases that expand to the same call mostly become equal.
void Normalize(Case& c);

// Multiply-adds of the two products if no key were hidden, plus a weight for each element made: the unit of effort.
double Work(const Case& c);

}  // namespace attnfuzz
