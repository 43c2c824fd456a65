// Prints what the Python package must know of the tables here:  build/vocabulary > python/attnfuzz/vocabulary.json
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/words.h"
#include "cases/recipe/fields.h"
#include "invariants/invariant.h"
#include "oracles/rules.h"
#include "recordings/names.h"

int main() {
  using namespace attnfuzz;
  nlohmann::ordered_json all = {{"allowances", AllowanceNames(kEveryAllowance)}};
  for (const char* name : {"form", "layout", "dtype", "mask", "kv_dtype", "q_dtype", "scales_per"})
    all["words"][name] = GetField(name).words;
  for (const Field& field : OptionFields()) {
    const double off = field.Default({});
    auto& value = all["defaults"][field.name] = off;
    if (!field.Is(Field::kReal)) value = static_cast<int64_t>(off);
    if (!field.words.empty()) value = (all["words"][field.name] = field.words).at(static_cast<size_t>(off));
    if (field.IsNumericOption()) all["numeric"].push_back(field.name);
  }
  for (int n = 1; n < kEncodedCount; ++n) {
    const Encoding& encoding = EncodingOf(static_cast<Encoded>(n));
    all["encodings"][std::string(encoding.name)] = {encoding.block, encoding.block_bytes, encoding.has_global_scale,
                                                    encoding.holds_scale ? "" : Name(encoding.scale)};
  }
  for (const Invariant& invariant : kInvariants) all["invariants"].push_back(invariant.name);
  for (const Output& output : kOutputs) all["outputs"][output.name] = 1 << output.id;
  for (const KnownName& known : KnownNames())
    if (known.Is(KnownName::kParameter)) all["aliases"][known.name] = Split(known.aliases, " ");
  for (const Unmodelled& option : UnmodelledOptions())
    for (const std::string& ending : Split(option.endings, " ")) all["unmodelled"][ending] = option.neutral;
  for (const DTypeNames& names : kDTypeNames)
    all["dtypes"][std::string(names.own)] = Split(fmt::format("{} {}", names.numpy, names.others), " ");

  std::vector<std::string> lines;
  for (const auto& [name, table] : all.items()) lines.push_back(fmt::format("\"{}\": {}", name, table.dump()));
  fmt::print("{{{}}}\n", fmt::join(lines, ",\n"));
}
