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

OutputAllowances ParseAllowances(std::string_view text) {
  std::array<std::string_view, kOutputCount> output_names;
  std::ranges::transform(kOutputs, output_names.begin(), &Output::name);
  OutputAllowances allowances;
  for (const std::string& word : Split(text, ",")) {
    const size_t colon = word.find(':');
    OutputSet outputs;
    colon == std::string::npos ? outputs.set() : outputs.set(IndexOf(word.substr(0, colon), output_names, "output"));
    allowances |= {1U << IndexOf(word.substr(colon + 1), kAllowanceNames, "allowance"), outputs};
  }
  return allowances;
}

std::vector<std::string> AllowanceNames(const OutputAllowances& allowances) {
  std::vector<std::string> names;
  for (size_t bit = 0; bit < kAllowanceNames.size(); ++bit) {
    std::vector<std::string> limited;
    for (const Output& output : kOutputs) {
      if ((allowances[output.id] >> bit & 1) != 0)
        limited.push_back(fmt::format("{}:{}", output.name, kAllowanceNames[bit]));
    }
    if (limited.size() == kOutputCount) limited = {std::string(kAllowanceNames[bit])};
    names.insert(names.end(), limited.begin(), limited.end());
  }
  return names;
}

EmptyRows ParseEmptyRows(std::string_view text) {
  return static_cast<EmptyRows>(IndexOf(text, kEmptyRowsNames, "rule for empty rows"));
}

std::string_view Name(EmptyRows rule) { return kEmptyRowsNames.at(static_cast<size_t>(rule)); }

}  // namespace attnfuzz
