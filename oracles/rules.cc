#include "oracles/rules.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "base/words.h"

namespace attnfuzz {
namespace {

// In the order of their bits.
constexpr std::array<std::string_view, 11> kAllowanceNames = {"prescale",    "low-scores",  "tf32",     "split",
                                                              "rounded-sum", "low-lse",     "low-sums", "fast-tanh",
                                                              "dequant",     "fp8-weights", "int8-q"};
constexpr std::array<std::string_view, 3> kEmptyRowsNames = {"zero", "nan", "any"};

template <size_t kCount>
int IndexOf(std::string_view text, const std::array<std::string_view, kCount>& names, std::string_view what) {
  std::string word = Lowercase(Trim(text));
  std::replace(word.begin(), word.end(), '_', '-');
  const auto found = std::find(names.begin(), names.end(), word);
  if (found != names.end()) return static_cast<int>(found - names.begin());
  const std::vector<std::string> known(names.begin(), names.end());
  throw InputError("unknown {} '{}' (known: {}){}", what, text, fmt::join(known, ", "), Suggestion(word, known));
}

}  // namespace

Allowances ParseAllowances(std::string_view text) {
  Allowances allowances = 0;
  for (const std::string& word : Split(text, ",")) allowances |= 1U << IndexOf(word, kAllowanceNames, "allowance");
  return allowances;
}

std::vector<std::string> AllowanceNames(Allowances allowances) {
  std::vector<std::string> names;
  for (size_t bit = 0; bit < kAllowanceNames.size(); ++bit) {
    if ((allowances >> bit & 1) != 0) names.emplace_back(kAllowanceNames[bit]);
  }
  return names;
}

EmptyRows ParseEmptyRows(std::string_view text) {
  return static_cast<EmptyRows>(IndexOf(text, kEmptyRowsNames, "rule for empty rows"));
}

std::string_view Name(EmptyRows rule) { return kEmptyRowsNames.at(static_cast<size_t>(rule)); }

}  // namespace attnfuzz
