#include "invariants/tally.h"

#include <nlohmann/json.hpp>

#include "base/json_text.h"
#include "cases/recipe/case_text.h"

namespace attnfuzz {

void PairTally::Add(const PairTally& other) {
  pairs += other.pairs;
  differ += other.differ;
  in_gradients += other.in_gradients;
  promised |= other.promised;
  if (other.example && (!example || Work(*other.example) < Work(*example))) example = other.example;
}

void PairTallies::Add(const PairTallies& other) {
  for (size_t id = 0; id < size(); ++id) (*this)[id].Add(other[id]);
}

void to_json(json& object, const PairTallies& tallies) {
  for (const Invariant& invariant : kInvariants) {
    const PairTally& tally = tallies[invariant.id];
    object[invariant.name] = {{"pairs", tally.pairs},
                              {"differ", tally.differ},
                              {"in_gradients", tally.in_gradients},
                              {"promised", tally.promised},
                              {"case", tally.example ? CaseJson(*tally.example) : json()}};
  }
}

void from_json(const json& object, PairTallies& tallies) {
  for (const Invariant& invariant : kInvariants) {
    if (!object.contains(invariant.name)) continue;
    const json &member = object[invariant.name], &example = member.at("case");
    tallies[invariant.id] = {member.at("pairs"), member.at("differ"), member.at("in_gradients"),
                             example.is_null() ? std::nullopt : std::optional(ParseCase(example.dump())),
                             member.at("promised")};
  }
}

}  // namespace attnfuzz
