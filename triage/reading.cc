#include "triage/reading.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace attnfuzz {
namespace {

struct Convention {
  std::string_view name, meaning;
  bool (*applies)(const Case&, const Result&);
  void (*apply)(Attention&, Outputs&);
  int size = 1;  // Part of another convention counts as two, so that the whole is tried first.
};

constexpr auto kLeft = &Options::window_left, kRight = &Options::window_right;

template <auto... kSides>
bool HasWindow(const Case& c, const Result&) {
  return ((c.options.*kSides >= 0) || ...);
}

bool IsAligned(const Case& c, Causal align) {
  return c.options.Alignment() == align && (c.options.causal != Causal::kNone || c.UsesPositions());
}

template <Causal kAlign>
void Realign(Attention& a, Outputs&) {
  a.options.window_align = kAlign;
  if (a.options.causal != Causal::kNone) a.options.causal = kAlign;
}

template <int kChange, auto... kSides>
void Rewindow(Attention& a, Outputs&) {
  for (int64_t* side : {&(a.options.*kSides)...})
    if (*side >= 0) *side = std::max<int64_t>(*side + kChange, 0);
}

void InvertMask(Attention& a, Outputs&) {
  if (!a.mask || a.mask.dtype != DType::kBool) return;
  a.mask = a.mask.As(DType::kBool);
  std::for_each_n(a.mask.data, a.mask.Count(), [](std::byte& shown) { shown = std::byte{shown == std::byte{0}}; });
}

// For a convention under which they would have other shapes or units.
void DropGradients(Attention& a, Outputs& output) {
  a.dout = {};
  for (const Output& gradient : kGradients) output[gradient.id] = {};
}

void InterleaveHeads(Attention& a, Outputs& output) {
  if (a.kv_heads() == 1 || a.kv_heads() == a.q_heads()) return;
  DropGradients(a, output);
  for (Tensor* source : {&a.k, &a.v, &a.k_scales.values, &a.v_scales.values}) {
    if (!*source) continue;
    Tensor each =
        Tensor::Uninitialized(source->dtype, {source->shape[0], a.q_heads(), source->shape[2], source->shape[3]});
    for (int64_t h = 0; h < a.q_heads(); ++h) Copy(source->Slice(1, h % source->shape[1], 1), each.Slice(1, h, 1));
    for (const int axis : {0, 2}) each.strides[axis] *= each.shape[axis] > 1 ? 1 : 0;  // Shared scales stay so.
    *source = each;
  }
}

bool HasLse(const Result& result) { return !result.outputs.empty() && result.outputs[0][kLse]; }

// Replaces each row's LSE by change(lse, b, h, i).
template <typename Change>
void ChangeLse(Outputs& output, Change change) {
  if (!output[kLse]) return;
  const Tensor lse = output[kLse] = output[kLse].As(DType::kF64);
  auto* values = reinterpret_cast<double*>(lse.data);
  for (int64_t n = 0, heads = lse.shape[1], rows = lse.shape[2]; n < lse.Count(); ++n)
    values[n] = change(values[n], n / rows / heads, n / rows % heads, n % rows);
}

void NaturalLse(Attention&, Outputs& output) {
  ChangeLse(output, [](double lse, int64_t, int64_t, int64_t) { return lse * std::numbers::ln2; });
}

void AddSinkToLse(Attention& a, Outputs& output) {
  ChangeLse(output, [&](double lse, int64_t, int64_t h, int64_t) {
    return a.sinks ? std::max(lse, a.Sink(h)) + std::log1p(std::exp(-std::fabs(lse - a.Sink(h)))) : lse;
  });
}

bool MayShiftLse(const Case& c, const Result& result) {
  return c.alibi != Alibi::kNone && c.options.causal != Causal::kNone && HasLse(result);
}

template <bool kFromLastKey>
void UnshiftLse(Attention& a, Outputs& output) {
  if (a.options.causal == Causal::kNone) return;
  ChangeLse(output, [&](double lse, int64_t b, int64_t h, int64_t i) {
    return lse - a.Slope(b, h) * static_cast<double>(a.Position(b, i) - (kFromLastKey ? a.KvLen(b) - 1 : 0));
  });
}

void ScaleSinks(Attention& a, Outputs& output) {
  if (!a.sinks) return;
  output[kDsinks] = {};
  a.sinks = a.sinks.As(DType::kF64);
  std::for_each_n(reinterpret_cast<double*>(a.sinks.data), a.sinks.Count(),
                  [&](double& sink) { sink = std::isfinite(sink) ? sink * a.Scale() : sink; });
}

bool CanSwapAxes(const Attention& a) {
  return a.q.shape == a.k.shape && !a.mask && !a.blocks && !a.indices && !a.alibi_slopes && !a.sinks && !a.k_scales &&
         a.q_lens.empty() && a.kv_lens.empty();
}

void SwapAxes(Attention& a, Outputs& output) {
  if (!CanSwapAxes(a)) return;
  for (Tensor* tensor : {&a.q, &a.k, &a.v, &output[kOut]}) *tensor = tensor->Transposed(1, 2);
  output[kLse] = {};
  DropGradients(a, output);
}

constexpr Convention kConventions[] = {
    {"top_left", "causal is aligned top_left: query i sees keys 0 to i",
     [](const Case& c, const Result&) { return IsAligned(c, Causal::kBottomRight); }, Realign<Causal::kTopLeft>},
    {"bottom_right", "causal is aligned bottom_right: the last query sees the last key",
     [](const Case& c, const Result&) { return IsAligned(c, Causal::kTopLeft); }, Realign<Causal::kBottomRight>},
    {"narrower-window", "the window is one key narrower", HasWindow<kLeft, kRight>, Rewindow<-1, kLeft, kRight>},
    {"wider-window", "the window is one key wider", HasWindow<kLeft, kRight>, Rewindow<1, kLeft, kRight>},
    {"narrower-left-window", "the window is one key narrower on the left", HasWindow<kLeft>, Rewindow<-1, kLeft>, 2},
    {"wider-left-window", "the window is one key wider on the left", HasWindow<kLeft>, Rewindow<1, kLeft>, 2},
    {"narrower-right-window", "the window is one key narrower on the right", HasWindow<kRight>, Rewindow<-1, kRight>,
     2},
    {"wider-right-window", "the window is one key wider on the right", HasWindow<kRight>, Rewindow<1, kRight>, 2},
    {"inverted-mask", "True in the mask hides a key",
     [](const Case& c, const Result&) { return c.mask == MaskKind::kBool; }, InvertMask},
    {"interleaved-heads", "query head h reads key head h % kv_heads",
     [](const Case& c, const Result&) { return c.kv_heads > 1 && c.kv_heads < c.q_heads; }, InterleaveHeads},
    {"lse-base-2", "LSE is a logarithm to base 2", [](const Case&, const Result& result) { return HasLse(result); },
     NaturalLse},
    {"unit-scale", "the default scale is 1", [](const Case& c, const Result&) { return !c.options.scale; },
     [](Attention& a, Outputs&) { a.options.scale = a.options.scale.value_or(1); }},
    {"other-layout", "heads and tokens are swapped: see --layout",
     [](const Case& c, const Result&) {
       return c.q_len == c.kv_len && c.q_heads == c.kv_heads && c.mask == MaskKind::kNone;
     },
     SwapAxes},
    {"cap-after-bias", "the soft cap comes after ALiBi and an additive mask",
     [](const Case& c, const Result&) {
       return c.options.softcap > 0 && (c.alibi != Alibi::kNone || c.mask == MaskKind::kAdditive);
     },
     [](Attention& a, Outputs&) { a.caps_bias = true; }},
    {"scaled-sink", "the sink is multiplied by the scale",
     [](const Case& c, const Result&) { return c.sinks != Sinks::kNone; }, ScaleSinks},
    {"lse-without-sink", "LSE leaves out the sink",
     [](const Case& c, const Result& result) { return c.sinks != Sinks::kNone && HasLse(result); }, AddSinkToLse},
    {"lse-shifted-by-alibi", "causal ALiBi adds slope x j, which shifts LSE", MayShiftLse, UnshiftLse<false>},
    {"lse-shifted-from-end", "causal ALiBi counts from the last key, which shifts LSE", MayShiftLse, UnshiftLse<true>},
};
constexpr size_t kConventionCount = std::size(kConventions);

bool Has(const Reading& reading, size_t convention) { return ((reading.conventions >> convention) & 1) != 0; }

// A result's calls, outputs and criteria, as a reading has them.
struct Reread {
  Reread(Trial& own, const Kernel& kernel, const Result& result, const Reading& reading)
      : outputs(result.outputs), criteria(kernel) {
    for (size_t step = 0; step < outputs.size(); ++step) {
      own.Adopt(step, outputs[step]);
      outputs[step].appended.reset();
    }
    std::vector<Call> calls = own.calls();
    for (size_t step = 0; step < outputs.size(); ++step) {
      for (size_t n = 0; n < kConventionCount; ++n)
        if (Has(reading, n)) kConventions[n].apply(calls[step].attention, outputs[step]);
    }
    trial = Trial(std::move(calls));
    criteria.rules.allow |= reading.allow;
  }

  std::vector<Outputs> outputs;
  Criteria criteria;
  Trial trial{Case()};
};

}  // namespace

std::vector<std::string> Reading::Names() const {
  std::vector<std::string> names;
  for (size_t n = 0; n < kConventionCount; ++n) {
    if (Has(*this, n)) names.emplace_back(kConventions[n].name);
  }
  for (std::string& name : AllowanceNames(allow)) names.push_back(std::move(name));
  return names;
}

int Reading::ConventionsSize() const {
  int size = 0;
  for (size_t n = 0; n < kConventionCount; ++n) size += Has(*this, n) ? kConventions[n].size : 0;
  return size;
}

Reading Reading::FromNames(const std::vector<std::string>& names) {
  Reading reading;
  for (const std::string& name : names) {
    const auto* convention = std::ranges::find(kConventions, name, &Convention::name);
    reading = reading | (convention == std::end(kConventions) ? Reading{ParseAllowances(name)}
                                                              : Reading{0, 1U << (convention - kConventions)});
  }
  return reading;
}

std::vector<Reading> ConventionsFor(const Case& c, const Result& result) {
  std::vector<Reading> readings;
  for (size_t n = 0; !result.FailedGradient() && n < kConventionCount; ++n) {
    if (kConventions[n].applies(c, result)) readings.push_back({0, 1U << n});
  }
  return readings;
}

std::string_view ExplainConvention(std::string_view name) {
  const auto* convention = std::ranges::find(kConventions, name, &Convention::name);
  return convention == std::end(kConventions) ? "" : convention->meaning;
}

Rejudged Rejudge(Trial& trial, const Kernel& kernel, const Result& result, const Reading& reading) {
  Rejudged rejudged{result};
  if (!reading || !result.message.empty() || result.outputs.empty()) return rejudged;
  Result& again = rejudged.result;
  again.verdict = Verdict::kUndecided;
  again.figures = {};
  Reread reread(trial, kernel, result, reading);
  for (size_t step = 0; step < result.outputs.size() && !IsFailure(again.verdict); ++step) {
    reread.trial.Check(step, reread.outputs[step], reread.criteria, &again);
    again.error = result.error;

    const Expected &own = trial.Answer(step, kernel), &expected = reread.trial.Answer(step, reread.criteria);
    if (own.rows.size() != expected.rows.size()) continue;
    for (const size_t row : trial.Check(step, result.outputs[step], kernel).failed_rows) {
      if (row < own.rows.size() && own.rows[row].decided)
        rejudged.keeps_rows &= expected.rows[row].decided || expected.rows[row].empty;
    }
  }
  return rejudged;
}

ErrorSize SizeAgainst(Trial& trial, const Kernel& kernel, const Result& result, const Reading& reading,
                      const OutputAllowances& added) {
  Reread r(trial, kernel, result, reading);
  for (size_t step = 0; step < r.outputs.size(); ++step) {
    const Judgement judgement = r.trial.Check(step, r.outputs[step], r.criteria);
    if (!IsBeyondBudget(judgement.verdict)) continue;
    return CompareWithRounding(r.trial.calls()[step].attention, r.trial.Answer(step, r.criteria), r.outputs[step],
                               judgement, r.criteria.rules.allow | added);
  }
  return ErrorSize::kAlike;
}

}  // namespace attnfuzz
