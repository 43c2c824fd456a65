// How the pairs of a run came out.
#pragma once

#include <array>
#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "invariants/invariant.h"

namespace attnfuzz {

struct PairTally {
  int64_t pairs = 0, differ = 0;
  int64_t in_gradients = 0;     // Those that differ in nothing else.
  std::optional<Case> example;  // The cheapest case that had one.
  bool promised = false;

  void Add(const PairTally& other);
};

struct PairTallies : std::array<PairTally, kInvariantCount> {
  void Add(const PairTallies& other);
};

// An object with a member for each invariant, as in the `covered` of a run. One that is missing has no pairs.
void to_json(nlohmann::json& object, const PairTallies& tallies);
void from_json(const nlohmann::json& object, PairTallies& tallies);

}  // namespace attnfuzz
