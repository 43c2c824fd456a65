// What a kernel says of itself. kernels/protocol.h explains each member.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json_text.h"
#include "cases/recipe/domain.h"
#include "invariants/invariant.h"
#include "oracles/rules.h"

namespace attnfuzz {

struct Descriptor {
  Domain domain;
  Domain promised;  // Outside it lie the tentative layouts.
  Rules rules;
  Invariants invariants;
  OutputSet outputs;
  bool compiles = false, tests_backward = false;
  std::string device, interpreter, file, version, sources;
  std::map<std::string, std::string> versions, unused;
  std::optional<Case> example;
  std::vector<std::string> notes, unvaried;
  std::string backward, no_gradients;

  bool OnGpu() const { return device.starts_with("cuda"); }
};

// Throws InputError.
Descriptor ParseDescriptor(const json& hello);

}  // namespace attnfuzz
