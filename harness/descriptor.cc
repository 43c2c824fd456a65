#include "harness/descriptor.h"

#include <nlohmann/json.hpp>

#include "cases/recipe/case_text.h"

namespace attnfuzz {

Descriptor ParseDescriptor(const json& hello) {
  std::string domain = hello.value("domain", ""), promised;
  for (const Domain declared = Domain::Parse(domain); const json& pair : hello.value("tentative", json::array())) {
    const auto [wider, narrower] = pair.get<std::pair<std::string, std::string>>();
    if (declared.Names(*Domain::Parse(wider).clauses()[0].terms[0].field)) continue;
    domain += " " + wider;
    promised += " " + narrower;
  }
  Descriptor descriptor{.domain = Domain::ParseDeclared(domain),
                        .promised = Domain::Parse(promised),
                        .rules = {.empty_rows = ParseEmptyRows(hello.value("empty_rows", "zero")),
                                  .padded_rows = ParseEmptyRows(hello.value("padded_rows", "any"))},
                        .outputs = hello.at("outputs").get<unsigned>(),
                        .compiles = hello.value("compiles", false)};
  const auto read = [&](const char* key, auto& member) {
    if (hello.contains(key) && !hello[key].is_null()) hello[key].get_to(member);
  };
  read("device", descriptor.device);
  read("interpreter", descriptor.interpreter);
  read("file", descriptor.file);
  read("version", descriptor.version);
  read("versions", descriptor.versions);
  read("unused", descriptor.unused);
  read("notes", descriptor.notes);
  read("sources", descriptor.sources);
  read("unvaried", descriptor.unvaried);
  read("backward", descriptor.backward);
  read("tests_backward", descriptor.tests_backward);
  read("no_gradients", descriptor.no_gradients);
  for (const json& name : hello.value("allow", json::array()))
    descriptor.rules.allow |= ParseAllowances(name.get<std::string>());
  descriptor.invariants = ParseInvariants(hello.value("invariant", ""));
  if (const json example = hello.value("example", json()); !example.is_null()) {
    descriptor.example = ParseCase(example.is_string() ? example.get<std::string>() : example.dump());
  }
  return descriptor;
}

}  // namespace attnfuzz
