// The fields of a case by name. Case text, domains, the search and the database all work from this one table.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cases/recipe/case.h"

namespace attnfuzz {

// Every value travels as a double: a number, the index of a word, or NaN for an absent scale.
struct Field {
  enum Flags {
    kPlain = 1,    // One of the ten plain fields.
    kDerived = 2,  // Computed from other fields, and never part of a case's text. Setting it changes those.
    kOptIn = 4,    // Stays at its default for a kernel whose domain does not name it.
    kReal = 8,     // Need not be a whole number.
  };

  std::string name;
  double (*get)(const Case&);
  void (*set)(Case&, double);
  int flags = 0;
  std::vector<std::string> words;  // Empty for a number.
  double min = 0, max = 0;
  bool (*applies)(const Case&) = nullptr;    // Null: always.
  std::string_view needs;                    // When it applies, for messages.
  double (*follows)(const Case&) = nullptr;  // A default that depends on other fields.

  bool Is(Flags flag) const { return (flags & flag) != 0; }
  bool AppliesTo(const Case& c) const { return applies == nullptr || applies(c); }
  double Default(const Case& c) const;
  bool IsDefault(const Case& c) const;

  // Both use "default" for an absent scale. Parse throws InputError.
  std::string Text(double value) const;
  double Parse(std::string_view text) const;
};

// Sorted by name.
std::span<const Field> Fields();

const Field* FindField(std::string_view name);

// Throws InputError with a suggestion.
const Field& GetField(std::string_view name);

// Sets a field and moves those that are tied to it, so that Normalize keeps the new value.
void Steer(Case& c, const Field& field, double value);

}  // namespace attnfuzz
