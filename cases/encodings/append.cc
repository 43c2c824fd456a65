#include "cases/encodings/append.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace attnfuzz {
namespace {

// Kernels keep a scale away from zero by a constant such as 1e-6.
constexpr double kScaleFloor = 0x1p-13;

// The values that share one scale in one row.
class BlockCheck {
 public:
  BlockCheck(const Scales& scales, DType dtype) : scales_(scales), encoding_(scales.encoding()), rule_(scales, dtype) {}

  // `scale` is without the global one.
  const char* ScaleFault(double scale, double largest_value) const {
    const double needed = largest_value / encoding_.largest / scales_.global;
    if (!std::isfinite(scale)) return "is not finite";
    if (largest_value > 0 && std::fabs(scale) > std::max(AppendRule::kMostHeadroom * needed, rule_.scale_floor))
      return "wastes most of the codes";
    const bool clips = Quotients(largest_value, scale).first > encoding_.reach;
    return clips && std::fabs(scale) < rule_.largest_scale ? "clips it" : nullptr;
  }

  // The lowest and the highest code that may stand for it.
  std::pair<double, double> Codes(double value, double scale) const {
    if (scale == 0) return {-encoding_.reach, encoding_.reach};
    const auto [least, most] = Quotients(std::fabs(value), scale);
    if (std::signbit(value) == std::signbit(scale)) return {encoding_.Nearest(least), encoding_.Nearest(most)};
    // A range with one more code below zero may be used without it.
    return {encoding_.Nearest(-most), scales_.IsPerToken()
                                          ? encoding_.Nearest(-least)
                                          : std::max<double>(encoding_.Nearest(-least), -encoding_.largest)};
  }

 private:
  std::pair<double, double> Quotients(double magnitude, double scale) const {
    const double off = std::fabs(scale) * rule_.scale_unit + rule_.scale_tiny, over_global = magnitude / scales_.global;
    const double least = over_global / (std::fabs(scale) + off) * (1 - rule_.unit) - rule_.tiny;
    if (std::fabs(scale) <= off) return {least, kInfinity};
    return {least, over_global / (std::fabs(scale) - off) * (1 + rule_.unit) + rule_.tiny};
  }

  const Scales& scales_;
  const Encoding& encoding_;
  AppendRule rule_;
};

}  // namespace

Tensor LastTokens(const Attention& a, const Tensor& tensor, int64_t count) {
  const Tensor last = Tensor::Uninitialized(tensor.dtype, {tensor.shape[0], tensor.shape[1], count, tensor.shape[3]});
  for (int64_t b = 0; b < a.batch(); ++b)
    Copy(tensor.Slice(0, b, 1).Slice(2, a.KvLen(b) - count, count), last.Slice(0, b, 1));
  return last;
}

Tensor WithLastTokens(const Attention& a, const Tensor& tensor, const Tensor& tokens) {
  const Tensor copy = tensor.As(tensor.dtype);
  for (int64_t b = 0, count = tokens.shape[2]; b < a.batch(); ++b)
    Copy(tokens.Slice(0, b, 1), copy.Slice(0, b, 1).Slice(2, a.KvLen(b) - count, count));
  return copy;
}

void ReplaceLastTokens(Attention& a, const Appended& appended) {
  const auto replace = [&](Tensor& codes, Scales& scales, const Operand& last) {
    codes = WithLastTokens(a, codes, last.values);
    if (scales.IsPerToken()) scales.values = WithLastTokens(a, scales.values, last.scales.values);
  };
  replace(a.k, a.k_scales, appended.k);
  replace(a.v, a.v_scales, appended.v);
}

AppendRule::AppendRule(const Scales& scales, DType dtype)
    : unit(0x1p-21 + (dtype == DType::kF16    ? 0x1p-11
                      : dtype == DType::kBF16 ? 0x1p-8
                                              : 0)),
      tiny(0x1p-25) {
  if (!scales.IsPerToken()) return;
  const DType type = scales.encoding().scale;
  largest_scale = kInfinity;
  scale_floor = kScaleFloor;
  if (type == DType::kF16) std::tie(scale_unit, scale_tiny, largest_scale) = std::tuple(0x1p-11, 0x1p-25, 65504);
  if (type != DType::kE4M3) return;
  std::tie(scale_unit, scale_tiny, largest_scale) = std::tuple(0x1p-4, 0x1p-10, 448);
  scale_floor = 0x1p-6;  // The least that is normal.
}

std::optional<std::string> AppendFault(const Attention& a, const std::string& name, const Tensor& given,
                                       const Operand& written) {
  const Scales& scales = written.scales;
  const BlockCheck check(scales, given.dtype);
  const auto& [batch, heads, tokens, channels] = given.shape;
  const int64_t blocks = scales.encoding().ScalesInRow(channels);
  std::vector<double> values(channels / std::max<int64_t>(blocks, 1));
  for (int64_t n = 0; !values.empty() && n < batch * heads * tokens * blocks; ++n) {
    const int64_t row = n / blocks, b = row / tokens / heads, h = row / tokens % heads, i = row % tokens;
    const int64_t first = n % blocks * std::ssize(values);
    double largest = 0;
    for (int64_t d = 0; d < std::ssize(values); ++d) {
      values[d] = given.Get(b, h, i, first + d);
      largest = std::max(largest, std::isnan(values[d]) ? kInfinity : std::fabs(values[d]));
    }
    if (largest == kInfinity) continue;
    const auto wrong = [&](int64_t d, const std::string& why) {
      return fmt::format("{}[{},{},{},{}] is wrong after the append: {}", name, b, h, a.KvLen(b) - tokens + i,
                         first + d, why);
    };
    const double scale = scales.values.Get(b, h, i, n % blocks);
    if (const char* fault = scales.IsPerToken() ? check.ScaleFault(scale, largest) : nullptr) {
      return wrong(0, fmt::format("the largest value is {:.6g}, and the scale {:.6g} {}", largest,
                                  scale * scales.global, fault));
    }
    for (int64_t d = 0; d < std::ssize(values); ++d) {
      const double code = written.values.Get(b, h, i, first + d);
      const auto [lowest, highest] = check.Codes(values[d], scale);
      if (code >= lowest && code <= highest) continue;
      return wrong(d, fmt::format("{:.6g} over the scale is {:.6g}, but its code is {}", values[d],
                                  values[d] / (scale * scales.global), code));
    }
  }
  return std::nullopt;
}

}  // namespace attnfuzz
