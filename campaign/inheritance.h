// What earlier runs left for a kernel, under whichever name they knew it.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "db/finding.h"
#include "harness/settings.h"

namespace attnfuzz {

struct Inheritance {
  // The name that the ids of its findings come from: its first one, unless another kernel had that before.
  std::string id_name;
  std::vector<Finding> open;
  std::vector<std::string> corpus;
  std::map<std::string, std::string> combinations;  // See db/combinations.h.
  std::vector<std::string> notes;                   // On what had to be left out.
};

struct KernelPast {
  std::string id_name;
  std::set<std::string> names;  // With the present one.
  std::vector<Finding> findings;
};

KernelPast LoadPast(const Database& database, const Settings& settings);

// Only a search gets more than `id_name`. The recordings of its open findings are then on the shelf.
Inheritance Inherit(const Database& database, const Settings& settings, bool searches, bool with_corpus);

}  // namespace attnfuzz
