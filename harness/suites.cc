#include "harness/suites.h"

#include <algorithm>

#include "base/paths.h"
#include "base/words.h"
#include "cases/recipe/case_text.h"
#include "harness/catalog.h"

namespace attnfuzz {

std::vector<std::string> Suites() {
  std::vector<std::string> names;
  for (const auto& file : fs::directory_iterator(ResourceFolder() / "corpus")) {
    if (file.path().extension() == ".jsonl") names.push_back(file.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

std::vector<Case> ReadSuite(const std::string& name) {
  const std::string file = ResourceFolder() / "corpus" / (name + ".jsonl");
  return ParseCases(ReadTextFile(file), file);
}

}  // namespace attnfuzz
