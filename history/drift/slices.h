// The sets of cases that a change may be pinned on.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "cases/recipe/case.h"

namespace attnfuzz {

// A set of indices into a list of cases.
class CaseSet {
 public:
  explicit CaseSet(size_t size) : words_((size + 63) / 64) {}

  void Add(size_t index) { words_[index / 64] |= uint64_t{1} << index % 64; }
  CaseSet operator&(const CaseSet& other) const;
  CaseSet Without(const CaseSet& other) const;
  int64_t Count() const { return CountShared(*this); }
  int64_t CountShared(const CaseSet& other) const;
  uint64_t Hash() const;

  // Calls `visit` with each index that `other` has too.
  template <typename Visit>
  void ForShared(const CaseSet& other, const Visit& visit) const {
    for (size_t w = 0; w < words_.size(); ++w) {
      for (uint64_t bits = words_[w] & other.words_[w]; bits != 0; bits &= bits - 1) {
        visit(w * 64 + std::countr_zero(bits));
      }
    }
  }

  std::vector<size_t> Indices() const;

 private:
  std::vector<uint64_t> words_;
};

struct Slice {
  std::string text;  // In the syntax of --only.
  int conditions = 0;
  CaseSet members;
};

// Combinations of a dtype, a range of kv_len and one other condition. The first is all cases, the simpler come earlier,
// and no two have the same members. They depend on the cases alone, never on results.
std::vector<Slice> SlicesOf(const std::vector<const Case*>& cases);

}  // namespace attnfuzz
