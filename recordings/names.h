// The names of a call's tensors and settings: in a recording, and as the parameters of a Python function.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "recordings/arrays.h"

namespace attnfuzz {

struct KnownName {
  enum Uses { kTensor = 1, kSetting = 2, kParameter = 4 };

  std::string name;
  int uses;
  // Separated by spaces. An alias means just the same, and a function may use it. A lookalike may differ in a
  // convention. A recording takes neither, but for those of scales, and suggests the name.
  std::string_view aliases, lookalikes;

  bool Is(Uses use) const { return (uses & use) != 0; }
};

const std::vector<KnownName>& KnownNames();

// An option of real kernels that changes the answer, and that the oracle does not have.
struct Unmodelled {
  const char* what;
  std::string_view endings;       // Of its names, each a whole word or more.
  double neutral = std::nan("");  // The value that switches it off, if one does.
};

const std::vector<Unmodelled>& UnmodelledOptions();

bool HasGradient(const Arrays& arrays);

// Replaces a setting. Throws InputError if there is none of that name.
void Override(Arrays& arrays, const std::string& name, const std::string& text);

// Drops what attnfuzz does not read, and adds the names of that to `ignored`. Throws InputError
// for a name that looks like a slip for one that is absent, since ignoring it would judge another call than the one
// that ran.
Arrays KnownArrays(Arrays arrays, std::vector<std::string>& ignored);

// Throws InputError if a name that attnfuzz does not read stands for an option that changes the answer, and its value
// does not switch that option off.
void RefuseUnmodelled(const Arrays& arrays);

}  // namespace attnfuzz
