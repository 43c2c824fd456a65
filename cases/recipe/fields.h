// The fields of a case by name. Case text, domains, the search and the database all work from this one table.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/random.h"
#include "cases/recipe/case.h"

namespace attnfuzz {

// When a field is in use, and those words for a message.
struct Condition {
  bool (*holds)(const Case&) = nullptr;  // Null: always.
  std::string_view text;
};

// Every value travels as a double: a number, the index of a word, or NaN for an absent scale.
struct Field {
  enum Flags {
    kPlain = 1,        // One of the ten that have a column in the database.
    kDerived = 2,      // Computed from other fields, and never part of a case's text. Setting it changes those.
    kOptIn = 4,        // Stays at its default for a kernel whose domain does not name it.
    kReal = 8,         // Need not be a whole number.
    kFloat = 16,       // Is rounded to f32.
    kSize = 32,        // Shrinks step by step.
    kPattern = 64,     // Decides the values, which show a fault but are not what it is about.
    kChoice = 128,     // Has so few values that each can be tried. So has every field with words.
    kRedundant = 256,  // Derived, and says nothing that the others do not.
    kReported = 512,   // A search says so if the kernel never gets it.
  };

  // How a member of Options changes the answer: through Attention::Band, through the ScoreRule, or in a way that only
  // the exact oracle knows.
  enum Effect { kNoOption, kBand, kScore, kOther };

  std::string name;
  double (*get)(const Case&);
  void (*set)(Case&, double);
  Effect effect = kNoOption;
  int flags = 0;
  std::vector<std::string> words;  // Empty for a number.
  double min = 0, max = 0;
  Condition when;
  double (*follows)(const Case&) = nullptr;  // A default that depends on other fields.

  std::string_view phrase;   // For a finding that needs it. By default, its name and value.
  std::string_view feature;  // Shared by the fields that one mistake usually breaks together. By default, its name.
  std::string_view aliases, lookalikes;  // As in recordings/names.h.

  // The share of the cases that get an option, and how. search/draws.cc has those that depend on the sizes.
  double chance = 0;
  void (*draw)(Case&, Random&) = nullptr;

  double simplest = 0;  // Its value in Case(). A row leaves this out.

  bool Is(Flags flag) const { return (flags & flag) != 0; }
  bool AppliesTo(const Case& c) const { return when.holds == nullptr || when.holds(c); }
  bool IsNumericOption() const { return effect != kNoOption && words.empty() && Is(kOptIn); }
  std::string Feature() const { return feature.empty() ? name : std::string(feature); }
  double Default(const Case& c) const { return follows != nullptr ? follows(c) : simplest; }
  bool IsDefault(const Case& c) const;

  // "causal=none", or with another relation.
  std::string DefaultClause(std::string_view relation = "=") const;

  // Both use "default" for an absent scale. Parse throws InputError.
  std::string Text(double value) const;
  double Parse(std::string_view text) const;
};

// Sorted by name.
std::span<const Field> Fields();

// Those of the members of Options, likewise.
std::span<const Field> OptionFields();

// The options that are not at their defaults, with their values.
std::vector<std::pair<const Field*, double>> OptionsInUse(const Options& options);

const Field* FindField(std::string_view name);

// Throws InputError with a suggestion.
const Field& GetField(std::string_view name);

// Sets a field and moves those that are tied to it, so that Normalize keeps the new value.
void Steer(Case& c, const Field& field, double value);

}  // namespace attnfuzz
