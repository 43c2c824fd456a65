#include "cases/layout/planes.h"

#include <algorithm>
#include <cmath>

namespace attnfuzz {
namespace {

double Loud(Holds holds) { return holds == Holds::kKeys ? 32 : 1000; }

Unused Element(DType dtype, double value) {
  Unused unused{.size = SizeOf(dtype)};
  Store(dtype, unused.bytes.data(), value);
  return unused;
}

// The largest, unless a shared scale would take that beyond what a kernel can round to its type.
std::byte LoudCode(const Scales& scales, DType dtype) {
  double most = 0;
  for (int64_t n = 0; !scales.IsPerToken() && n < scales.values.Count(); ++n)
    most = std::max(most, std::fabs(scales.Get(n / scales.values.shape[1], n % scales.values.shape[1], 0, 0)));
  const double limit = dtype == DType::kF16 ? 0x1p15 : 0x1p32;
  const auto value = static_cast<float>(std::min<double>(limit / most, scales.encoding().largest));
  std::byte code{};
  scales.encoding().encode(&value, 1, &code);
  return code;
}

void AddPlanes(const Call& call, const OperandMembers& operand, Placement placement, Holds holds,
               std::vector<Plane>& planes) {
  const Tensor& values = call.attention.*operand.values;
  const Scales& scales = call.attention.*operand.scales;
  const Fill fill = call.storage.fill;
  if (!scales) return planes.push_back({operand.name, values, placement, UnusedOf(values.dtype, fill, holds)});

  const Encoding& encoding = scales.encoding();
  const Unused scale =
      Element(encoding.scale, fill == Fill::kNan ? kNan : Loud(holds) / encoding.largest / scales.global);
  Unused codes{.size = 1};
  codes.bytes.fill(LoudCode(scales, call.attention.dtype()));
  if (encoding.block > 0) {
    const Unused unpacked = std::exchange(codes, {.size = encoding.block_bytes});
    encoding.pack(unpacked.bytes.data(), scale.bytes.data(), codes.bytes.data());
  } else if (fill == Fill::kNan && !IsInteger(encoding.code)) {
    codes = Element(encoding.code, kNan);
  }
  planes.push_back({operand.name, Packed(values, scales), placement, codes});
  if (scales.IsPerToken() && !encoding.holds_scale)
    planes.push_back({std::string(operand.name) + "_descale", scales.values, {}, scale, true});
}

}  // namespace

Unused UnusedOf(DType dtype, Fill fill, Holds holds) {
  return Element(dtype, fill == Fill::kNan ? kNan : fill == Fill::kZero ? 0 : Loud(holds));
}

std::vector<Plane> QueryPlanes(const Call& call) {
  std::vector<Plane> planes;
  AddPlanes(call, kOperands[0], call.storage.q, Holds::kKeys, planes);
  return planes;
}

std::vector<Plane> KeyPlanes(const Call& call) {
  std::vector<Plane> planes;
  planes.reserve(4);
  AddPlanes(call, kOperands[1], call.storage.k, Holds::kKeys, planes);
  AddPlanes(call, kOperands[2], call.storage.v, Holds::kValues, planes);
  return planes;
}

int64_t StoredWidth(const Attention& attention, int64_t channels) {
  return attention.k_scales ? attention.k_scales.encoding().StoredWidth(channels) : channels;
}

}  // namespace attnfuzz
