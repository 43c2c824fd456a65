#include "emit/row_numbers.h"

#include <algorithm>
#include <numeric>

#include "cases/layout/forms.h"

namespace attnfuzz {

RowNumbers::RowNumbers(const ScriptCall& call, const Output& output)
    : output_(output), view_(std::ranges::find(call.tensors, output.name, &ScriptTensor::name)->view) {
  if (!IsPacked(call.call.storage.form) || output.rows == Output::kByHead) return;
  starts_ = (output.rows == Output::kByKey ? KeyLengths : QueryLengths)(call.call.attention);
  std::exclusive_scan(starts_.begin(), starts_.end(), starts_.begin(), int64_t{0});
}

int64_t RowNumbers::Of(const OutputRow& row) const {
  if (starts_.empty()) return (row.batch * view_.shape[1] + row.head) * view_.shape[2] + row.token;
  const int64_t token = starts_[row.batch] + row.token;
  return output_.has_channels ? token * view_.shape[1] + row.head : row.head * view_.shape[1] + token;
}

}  // namespace attnfuzz
