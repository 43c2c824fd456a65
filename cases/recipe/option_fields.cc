// A row for each member of Options.
#include <bit>

#include "cases/recipe/field_rows.h"

namespace attnfuzz {
namespace {

void DrawScale(Case& c, Random& random) {
  const double usual = 1 / std::sqrt(std::fmax(c.head_dim, 1));
  const double choice = random.Unit();
  double scale = usual * (0.25 + 2 * random.Unit());
  if (choice < 0.15) scale = random.OneOf({1.0, 0.5, 0.125, 2.0});
  if (choice > 0.7) scale = std::ldexp(1 + random.Unit(), static_cast<int>(random.Between(-16, 15)));
  if (choice > 0.85) scale = random.Chance(0.4) ? 0 : -usual * (0.25 + 2 * random.Unit());
  c.options.scale = static_cast<float>(scale);
}

void DrawSoftcap(Case& c, Random& random) {
  const double any = std::round(8 * std::pow(100, random.Unit())) / 16;  // From 0.5 to 50.
  c.options.softcap = static_cast<float>(random.Chance(0.3) ? random.OneOf({20.0, 30.0, 50.0}) : any);
}

void DrawChunk(Case& c, Random& random) {
  const int64_t size = random.LogUpTo(std::max(c.kv_len, c.q_len));
  const auto tile = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)));
  c.options.chunk = random.Chance(0.4) ? size : std::max<int64_t>(tile + random.OneOf({-1, 0, 0, 0, 1}), 1);
  if (!c.options.HasWindow()) c.options.window_align = random.OneOf({Causal::kTopLeft, Causal::kBottomRight});
}

bool IsNotCausal(const Case& c) { return c.options.causal == Causal::kNone; }

}  // namespace

std::span<const Field> OptionFields() {
  using enum Field::Flags;
  using enum Causal;
  // clang-format off
  static const std::vector<Field> kRows = Completed({
      {.name = "causal", MEMBER(c.options.causal), .effect = Field::kBand, .flags = kPlain | kOptIn | kReported,
       .words = {"none", "top_left", "bottom_right"}, .aliases = "is_causal",
       .chance = 0.4, .draw = [](Case& c, Random& random) { c.options.causal = random.OneOf({kTopLeft, kBottomRight}); }},
      {.name = "scale", GET(c.options.scale.value_or(NAN)),
       .set = [](Case& c, double x) { c.options.scale = std::isnan(x) ? std::nullopt : std::optional<float>(x + 0.0); },
       .effect = Field::kScore, .flags = kPlain | kOptIn | kReal | kFloat | kReported, .min = -0x1p64, .max = 0x1p64,
       .phrase = "a scale of its own", .aliases = "softmax_scale sm_scale", .lookalikes = "scaling scale_value",
       .chance = 0.3, .draw = DrawScale},
      {.name = "softcap", MEMBER(c.options.softcap), .effect = Field::kScore, .flags = kOptIn | kReal | kFloat | kReported,
       .max = 0x1p64, .phrase = "a soft cap", .aliases = "logit_cap logits_soft_cap", .chance = 0.15, .draw = DrawSoftcap},
      {.name = "chunk", MEMBER(c.options.chunk), .effect = Field::kBand, .flags = kOptIn | kSize | kReported,
       .max = limits::kLength, .phrase = "chunks", .aliases = "attention_chunk attention_chunk_size chunk_size",
       .chance = 0.06, .draw = DrawChunk},
      {.name = "window_left", MEMBER(c.options.window_left), .effect = Field::kBand, .flags = kSize, .min = -1,
       .max = limits::kLength, .aliases = "window_size_left",
       .lookalikes = "window window_size sliding_window local_window_size pre_tokens"},
      {.name = "window_right", MEMBER(c.options.window_right), .effect = Field::kBand, .flags = kSize, .min = -1,
       .max = limits::kLength, .when = {IsNotCausal, "causal none"}, .aliases = "window_size_right",
       .lookalikes = "next_tokens"},
      {.name = "window_align", GET(c.options.window_align == kTopLeft),
       .set = [](Case& c, double x) { c.options.window_align = x != 0 ? kTopLeft : kBottomRight; },
       .effect = Field::kBand, .words = {"bottom_right", "top_left"},
       .when = {[](const Case& c) { return c.UsesPositions() && IsNotCausal(c); },
                "causal none, and a window, a chunk or alibi"}},
  });
  // clang-format on
  return kRows;
}

}  // namespace attnfuzz
