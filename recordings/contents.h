// Checked access to the arrays of a recording. Every method throws InputError, with the size found and the size
// expected.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cases/layout/storage.h"
#include "recordings/arrays.h"

namespace attnfuzz {

inline constexpr int64_t kAnySize = -1;

class Contents {
 public:
  // Gives the tensors of attention their true type where the metadata names a dtype that the file could not store.
  explicit Contents(Arrays arrays);

  bool Has(const std::string& name) const { return arrays_.tensors.contains(name); }
  std::optional<std::string> Text(const std::string& name) const;

  // Metadata, read as the case field of that name.
  std::optional<double> Setting(const std::string& name) const;

  const Tensor& Get(const std::string& name);

  // `axes` names the axes for a message, as in "[B, H, Sq]".
  Tensor Shaped(const std::string& name, const std::vector<int64_t>& shape, std::string_view axes);

  // A list of `count` integers from 0 to `most`. `limit` says what `most` is.
  std::vector<int64_t> Indices(const std::string& name, int64_t count, int64_t most, std::string_view limit);

  // Fails if a tensor is left that nothing has asked for.
  void CheckAllUsed(std::string_view form) const;

 private:
  Arrays arrays_;
  std::set<std::string> used_;
};

// A row-major tensor in the type that `setting` names, which must hold each of its values.
Tensor Narrowed(const std::string& name, const Tensor& tensor, DType dtype, std::string_view setting);

void CheckIntegers(const std::string& name, const Tensor& tensor);

}  // namespace attnfuzz
