// Where a row of an output lies in an emitted program, whose axes depend on the form.
#pragma once

#include "emit/script.h"
#include "invariants/relative.h"

namespace attnfuzz {

// Numbers the rows of one output of a call in row-major order.
class RowNumbers {
 public:
  RowNumbers(const ScriptCall& call, const Output& output);
  int64_t Of(const OutputRow& row) const;

 private:
  const Output& output_;
  const Tensor& view_;
  std::vector<int64_t> starts_;  // Of each sequence, if they are packed.
};

}  // namespace attnfuzz
