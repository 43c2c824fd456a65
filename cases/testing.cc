#include "cases/testing.h"

#include <algorithm>

#include "base/errors.h"
#include "cases/recipe/fields.h"

namespace attnfuzz {

Case DrawCase(Random& random) {
  Case c;
  for (const Field& field : Fields()) {
    if (field.Is(Field::kDerived) || field.Is(Field::kReal) || random.Chance(field.Is(Field::kPlain) ? 0.1 : 0.5))
      continue;
    const bool outer = field.name == "batch" || field.name.ends_with("heads");
    const double most = field.name.ends_with("strides") ? 4 : !field.words.empty() ? field.max : outer ? 4 : 12;
    const int64_t least = field.words.empty() && random.Chance(0.97) ? 1 : 0;
    field.set(c,
              std::clamp(static_cast<double>(random.Between(least, static_cast<int64_t>(most))), field.min, field.max));
  }
  c.storage.form = static_cast<Form>(random.Between(0, static_cast<int64_t>(Form::kSparse)));
  if (c.storage.page_order == PageOrder::kFar) c.storage.page_order = PageOrder::kShuffled;
  if (random.Chance(0.5)) c.options.scale = static_cast<float>(random.Unit() - 0.2);
  // Scales that waste or clip codes would be a fault of the kernel's.
  if (c.storage.form == Form::kCache && (c.scales_per == ScalesPer::kToken || BlockOf(c.kv_dtype) > 1))
    c.codes = Codes::kFull;
  c.sparsity = random.OneOf({0.0, 0.3, 0.7});
  for (std::vector<int64_t>* lengths : {&c.q_lens, &c.kv_lens, &c.steps}) {
    if (random.Chance(0.4)) *lengths = {random.Between(0, 12), random.Between(1, 12)};
  }
  Normalize(c);
  return c;
}

std::string ErrorOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "no error";
}

std::vector<double> BiasRow(const Attention& attention, int64_t b, int64_t h, int64_t i) {
  std::vector<double> bias(attention.KvLen(b));
  attention.Bias(b, h, i, {0, attention.KvLen(b)}, bias.data());
  return bias;
}

std::vector<double> Elements(const Tensor& tensor) {
  const Tensor wide = tensor.As(DType::kF64);
  const auto* first = reinterpret_cast<const double*>(wide.data);
  return {first, first + wide.Count()};
}

Tensor TensorOf(DType dtype, const std::vector<int64_t>& shape, const std::vector<double>& values) {
  Tensor tensor = Tensor::Uninitialized(dtype, shape);
  for (int64_t n = 0; n < tensor.Count(); ++n) {
    Store(dtype, tensor.data + n * SizeOf(dtype), values.empty() ? static_cast<double>(n) : values.at(n));
  }
  return tensor;
}

}  // namespace attnfuzz
