// What the tests of this folder share.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/random.h"
#include "cases/recipe/case.h"

namespace attnfuzz {

// A small normalized case of any form, with any options and placements, but no far ones and no earlier calls.
Case DrawCase(Random& random);

// The message of the InputError that `action` throws, or "no error".
std::string ErrorOf(const std::function<void()>& action);

std::vector<double> BiasRow(const Attention& attention, int64_t b, int64_t h, int64_t i);

// The elements in row-major order.
std::vector<double> Elements(const Tensor& tensor);

// A row-major tensor that holds `values`, or 0, 1, 2, ... if there are none.
Tensor TensorOf(DType dtype, const std::vector<int64_t>& shape, const std::vector<double>& values = {});

}  // namespace attnfuzz
