// For each field of the table, prints two cases that differ in it, and what the minimizer and `needs` make of a failure
// that depends on it alone.
#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "cases/recipe/case_text.h"
#include "triage/needs.h"

namespace attnfuzz {
namespace {

// A field must apply in one of these.
constexpr const char* kSettings[] = {
    R"("window_left":2)",
    R"("mask":"additive","mask_pattern":"band","mask_size":2,"scores":"needle_diagonal","score_gain":-3)",
    R"("mask":"bool","mask_pattern":"random","mask_broadcast":"h")",
    R"("form":"sparse","block_q":2,"block_k":2,"sparsity":0.5)",
    R"("form":"paged","page_size":4)",
    R"("form":"cache")",
    R"("indices":"full","top_k":3)",
    R"("form":"packed")",
    R"("kv_dtype":"e4m3")",
    R"("backward":"yes")",
    R"("backward":"yes","dout":"ones")",
    R"("form":"paged","page_size":2,"window_left":1)",
};

std::pair<Case, Case> Witness(const Field& field) {
  for (const char* setting : kSettings) {
    const Case without =
        ParseCase(fmt::format(R"({{"batch":2,"q_heads":2,"q_len":5,"kv_len":9,"head_dim":4,{}}})", setting));
    for (const double step : {1, 2, -1}) {
      const double from = std::isnan(field.get(without)) ? 0 : field.get(without);
      const double value = from + step * (field.Is(Field::kReal) ? 0.375 : 1);
      Case with = without;
      Steer(with, field, value);
      Normalize(with);
      if (field.get(with) == value && !field.IsDefault(with)) return {with, without};
    }
  }
  throw InternalError(fmt::format("{} applies in none of the settings", field.name));
}

nlohmann::json Examine(const Field& field) {
  const auto [with, without] = Witness(field);
  const auto always = [](const Case&) { return true; };
  const ShrinkProblem regardless{always, always, [] { return false; }};
  ShrinkProblem depending = regardless;
  depending.fails = [&, value = field.get(with)](const Case& c) { return field.get(c) == value; };
  Finding finding{.c = Minimize(with, depending).c};
  FindNeeds(finding, 0, depending);
  return {{"name", field.name},
          {"is_option", field.effect != Field::kNoOption},
          {"is_stored", !field.Is(Field::kDerived)},
          {"is_feature", field.effect != Field::kNoOption || field.Is(Field::kOptIn) || !field.words.empty()},
          {"with", CaseJson(with)},
          {"without", CaseJson(without)},
          {"reads_back", ParseCase(CaseLine(with)) == with},
          {"shrunk", CaseJson(finding.c)},
          {"shrunk_keeps_it", depending.fails(finding.c) && Simpler(finding.c, with)},
          {"shrunk_without_it", CaseLine(Minimize(with, regardless).c)},
          {"needs", finding.needs},
          {"region", finding.region}};
}

}  // namespace
}  // namespace attnfuzz

int main() {
  using namespace attnfuzz;
  for (const Field& field : Fields()) {
    // No recording is at hand. Each of the others only restates fields that are here.
    if (field.name != "recorded" && !field.Is(Field::kRedundant)) fmt::print("{}\n", Examine(field).dump());
  }
}
