// Seeded and literal cases for the oracles' tests.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/random.h"
#include "cases/recipe/case.h"

namespace attnfuzz {

using Matrix = std::vector<std::vector<double>>;

// [1, 1, rows, columns]
inline Tensor OneHead(DType dtype, const Matrix& rows) {
  const Tensor tensor = Tensor::Zeros(dtype, {1, 1, std::ssize(rows), std::ssize(rows[0])});
  for (int64_t i = 0; i < tensor.shape[2]; ++i) {
    for (int64_t j = 0; j < tensor.shape[3]; ++j) Store(dtype, tensor.At(0, 0, i, j), rows[i][j]);
  }
  return tensor;
}

// With a scale of 1, and an additive mask if `bias` is given.
inline Attention Literal(DType dtype, const Matrix& q, const Matrix& k, const Matrix& v, const Matrix& bias = {}) {
  Attention attention{.q = OneHead(dtype, q), .k = OneHead(dtype, k), .v = OneHead(dtype, v), .options = {.scale = 1}};
  if (!bias.empty()) attention.mask = OneHead(DType::kF64, bias);
  return attention;
}

template <typename Enum>
Enum UpTo(Random& random, Enum last) {
  return static_cast<Enum>(random.Between(0, static_cast<int64_t>(last)));
}

inline void DrawVisibility(Random& random, Case& c) {
  c.options.causal = UpTo(random, Causal::kBottomRight);
  if (random.Chance(0.25)) c.options.window_left = random.Between(-1, c.kv_len);
  if (random.Chance(0.15)) c.options.window_right = random.Between(-1, 9);
  c.options.window_align = random.OneOf({Causal::kTopLeft, Causal::kBottomRight});
  if (random.Chance(0.4)) {
    c.mask = random.OneOf({MaskKind::kBool, MaskKind::kAdditive});
    c.mask_dtype = UpTo(random, MaskType::kF16);
    c.mask_pattern = UpTo(random, MaskPattern::kConstant);
    c.mask_hidden = UpTo(random, MaskHidden::kLowest);
    c.mask_size = random.LogUpTo(c.kv_len);
    c.mask_broadcast = random.Chance(0.5) ? random.Between(0, 15) : 0;
  }
  if (random.Chance(0.2)) {
    c.storage.form = Form::kSparse;
    c.block_q = random.LogUpTo(16);
    c.block_k = random.LogUpTo(32);
    c.sparsity = random.Unit();
  }
  if (c.batch > 1 && random.Chance(0.5)) {
    if (c.storage.form == Form::kDense) c.storage.form = Form::kPadded;
    c.q_lens = {random.Between(0, c.q_len), c.q_len};
    c.kv_lens = {c.kv_len, random.Between(0, c.kv_len)};
  }
}

// Draws from every pattern and rule, with sizes that keep the multiprecision oracle to about `most_work` operations.
inline Case HostileCase(uint64_t seed, double most_work) {
  Random random(seed);
  Case c;
  do {
    c = {.dtype = UpTo(random, DType::kBF16), .batch = random.Between(1, 2), .kv_heads = random.Between(1, 2)};
    c.q_heads = c.kv_heads * random.LogUpTo(3);
    c.q_len = random.LogUpTo(70);
    c.kv_len = random.LogUpTo(1200);
    c.head_dim = random.LogUpTo(130);
    if (random.Chance(0.3)) c.v_dim = random.LogUpTo(70);
    if (random.Chance(0.02)) *random.OneOf({&c.batch, &c.q_len, &c.kv_len, &c.head_dim, &c.v_dim}) = 0;
  } while (static_cast<double>(c.batch * c.q_heads * c.q_len * c.kv_len * (c.head_dim + c.VDim() + 32)) > most_work);
  c.seed = static_cast<int64_t>(seed);
  if (random.Chance(0.3)) c.options.scale = random.OneOf({0.0F, -0.7F, 1.0F, 0x1p-16F, 0x1p16F, 13.3F});
  DrawVisibility(random, c);
  c.scores = UpTo(random, Scores::kUniformWide);
  c.needle = random.Between(0, c.kv_len - 1);
  if (random.Chance(0.5)) c.score_gain = random.Between(-4, random.OneOf({6, 20}));
  c.values = UpTo(random, Values::kUniformWide);
  if (random.Chance(0.4)) c.value_gain = random.Between(-40, 30);
  if (random.Chance(0.05)) c.nan_q = random.OneOf({NanQuery::kOne, NanQuery::kAll});
  if (random.Chance(0.25)) c.options.softcap = random.OneOf({0.01F, 0.5F, 7.3F, 50.0F, 3000.0F});
  Normalize(c);
  return c;
}

// The same with the options of serving kernels, alone and together.
inline Case HostileServingCase(uint64_t seed, double most_work) {
  Case c = HostileCase(seed, most_work);
  Random random(~seed + 1);
  if (random.Chance(0.4)) c.alibi = UpTo(random, Alibi::kPerSequence);
  if (random.Chance(0.5)) c.sinks = UpTo(random, Sinks::kPrecise);
  if (random.Chance(0.3)) c.options.chunk = random.LogUpTo(c.kv_len);
  if (random.Chance(0.4)) c.indices = UpTo(random, KeyLists::kMixed);
  c.top_k = random.LogUpTo(2 * c.kv_len);
  c.options.window_align = random.OneOf({Causal::kTopLeft, Causal::kBottomRight});
  c.storage.v_in_k = random.Chance(0.2);
  Normalize(c);
  return c;
}

// Either of those with a backward pass.
inline Case HostileTrainingCase(uint64_t seed, double most_work) {
  Case c = (seed % 3 == 0 ? HostileServingCase : HostileCase)(seed, most_work);
  Random random(~seed + 3);
  c.backward = true;
  c.storage.v_in_k = false;
  c.dout = random.Chance(0.4) ? Dout::kNormal : UpTo(random, Dout::kOneHot);
  if (random.Chance(0.3)) c.dout_gain = random.Between(-40, 30);
  if (random.Chance(0.2)) c.scores = Scores::kNeedlePairs;
  if (random.Chance(0.3)) std::swap(c.q_len, c.kv_len);
  Normalize(c);
  return c;
}

// Either of the first two on codes.
inline Case HostileQuantizedCase(uint64_t seed, double most_work) {
  Case c = (seed % 3 == 0 ? HostileServingCase : HostileCase)(seed, most_work);
  Random random(~seed + 2);
  c.kv_dtype = static_cast<Encoded>(random.Between(1, kEncodedCount - 1));
  if (random.Chance(0.3)) c.q_dtype = UpTo(random, Encoded::kE5M2);
  c.scales_per = UpTo(random, ScalesPer::kToken);
  c.codes = UpTo(random, Codes::kClipped);
  Normalize(c);
  return c;
}

}  // namespace attnfuzz
