// Each size and option of a case, sorted into the few classes that kernels branch on.
#pragma once

#include <bitset>
#include <span>
#include <string>
#include <vector>

#include "cases/recipe/domain.h"

namespace attnfuzz {

inline constexpr size_t kMaxClasses = 128;
using ClassSet = std::bitset<kMaxClasses>;

// One thing in which cases differ. A case is in at most one of its classes.
struct Aspect {
  enum Kind {
    kOption,  // Few calls have it, and a kernel's fastest path has none. Its first class is to be without it.
    kChoice,  // Every call makes it.
    kSize,
  };

  Kind kind;
  Domain when;                             // Other cases are in none of its classes.
  void (*draw)(Case&, Random&) = nullptr;  // Gives it a fresh value, from which one of a class is then reached.
  double share = 1;                        // Of the usual chance that an option is on.
  size_t begin = 0, end = 0;               // Its classes.
};

struct CaseClass {
  size_t aspect;
  Domain domain;
};

// One that others depend on comes before them. The first is the form.
std::span<const Aspect> Aspects();
std::span<const CaseClass> Classes();

ClassSet ClassesOf(const Case& c);

// The indices, rising.
std::vector<size_t> Members(const ClassSet& classes);

// The cases that are in all of them, in the syntax of --only.
std::string ClassesText(const ClassSet& classes);

// Moves a case toward a class, leaving it unnormalized. Its other fields may keep it out.
void Enter(size_t index, Case& c, Random& random);

}  // namespace attnfuzz
