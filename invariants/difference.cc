#include "invariants/difference.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/words.h"

namespace attnfuzz {
namespace {

const std::byte* ElementOf(const Tensor& tensor, const Output& output, const OutputRow& row, int64_t channel) {
  return output.rows == Output::kByHead ? tensor.At(row.head) : tensor.At(row.batch, row.head, row.token, channel);
}

// Its place among the numbers of its type, counted from zero.
int64_t Ordinal(DType dtype, const std::byte* element) {
  uint64_t bits = 0;
  std::memcpy(&bits, element, SizeOf(dtype));
  const uint64_t sign = uint64_t{1} << (8 * SizeOf(dtype) - 1);
  return static_cast<int64_t>(bits & (sign - 1)) * ((bits & sign) != 0 ? -1 : 1);
}

struct Gap {
  double size = 0;
  OutputRow row;
  int64_t channel = 0;
  const std::byte *own = nullptr, *other = nullptr;
};

std::string GapText(const Output& output, DType dtype, const Gap& gap, const std::string& relation) {
  std::vector<int64_t> index = {gap.row.batch, gap.row.head, gap.row.token, gap.channel};
  if (output.rows == Output::kByHead) index = {gap.row.head};
  index.resize(output.rank());
  const auto number = [&](const std::byte* element) { return static_cast<float>(Load(dtype, element)); };
  const int64_t ulps = std::abs(Ordinal(dtype, gap.own) - Ordinal(dtype, gap.other));
  return fmt::format("{}[{}] = {}, but {} {}: {}", output.name, Join(index, ","), number(gap.own), number(gap.other),
                     relation,
                     std::isinf(gap.size) ? "not both finite" : fmt::format("{:.2g} apart ({} ulp)", gap.size, ulps));
}

}  // namespace

bool IsUnspecified(const Attention& attention, const Output& output, const OutputRow& row, bool any_if_empty) {
  return output.rows == Output::kByQuery && (any_if_empty || output.is_logarithm) &&
         attention.KeysSeen(row.batch, row.head, row.token).empty();
}

std::optional<Difference> FindDifference(const Outputs& own, const Relative& relative, const Outputs& other,
                                         bool any_if_empty) {
  const Attention& a = relative.call.attention;
  for (const Output& output : kOutputs) {
    const Tensor &ours = own[output.id], &theirs = other[output.id];
    if (!ours || !theirs) continue;
    const DType dtype = ours.dtype;
    const int64_t width = a.Width(output);
    int64_t compared = 0, differing = 0;
    Gap widest;
    ForEachSharedRow(relative, output, [&](const OutputRow& own_row, const OutputRow& row) {
      compared += width;
      for (int64_t d = 0, found = 0; d < width; ++d) {
        const std::byte *x = ElementOf(ours, output, own_row, d), *y = ElementOf(theirs, output, row, d);
        if (Ordinal(dtype, x) == Ordinal(dtype, y) || (std::isnan(Load(dtype, x)) && std::isnan(Load(dtype, y))))
          continue;
        if (found++ == 0 && IsUnspecified(a, output, row, any_if_empty)) return;
        ++differing;
        const double size = std::fmin(std::fabs(Load(dtype, x) - Load(dtype, y)), kInfinity);
        if (size > widest.size) widest = {size, own_row, d, x, y};
      }
    });
    if (differing == 0) continue;
    return Difference{output.id, fmt::format("{}; {} of {} elements differ",
                                             GapText(output, dtype, widest, relative.text), differing, compared)};
  }
  return std::nullopt;
}

}  // namespace attnfuzz
