// The single choices that make up a case. Each redraws one aspect of it in place, and may leave it unnormalized.
#pragma once

#include <span>

#include "base/random.h"
#include "cases/recipe/case.h"

namespace attnfuzz {

// From 1 to `high`, and often next to the edge of a tile.
int64_t Length(Random& random, int64_t high);

// For the first few sequences. Normalize repeats them.
std::vector<int64_t> Lengths(Random& random, int64_t batch, int64_t longest);

int64_t HeadDim(Random& random);

void DrawWindow(Case& c, Random& random);
void DrawMask(Case& c, Random& random);
void DrawAlibi(Case& c, Random& random);
void DrawSinks(Case& c, Random& random);
void DrawKeyLists(Case& c, Random& random);
void DrawLatent(Case& c, Random& random);
void DrawEmptySequence(Case& c, Random& random);

// One thing that models rarely do, or an invalid call.
void DrawCorner(Case& c, Random& random);

// All sizes at once, with one axis stretched as far as `max_work` lets it.
void DrawShape(Case& c, Random& random, double max_work);

// One size, a little or a lot.
void NudgeShape(Case& c, Random& random);

// Halves sizes until the case is within `max_work`, sparing `keep` for as long as it can.
void FitWork(Case& c, Random& random, double max_work, const int64_t* keep = nullptr);

// The options of the case's form: lengths, capacity, pages, blocks.
void DrawFormOptions(Case& c, Random& random);

// The seed and the patterns of Q, K and V.
void DrawValues(Case& c, Random& random);

// Likewise, but of ordinary size, and only the patterns under which a misplaced key shows best.
void DrawRevealingValues(Case& c, Random& random);

void DrawScales(Case& c, Random& random);  // Of a case that has its kv_dtype.
void DrawDoutStrides(Case& c, Random& random);
// An earlier call that may leave state behind: the same shape with one thing changed, or with NaN in it.
void DrawEarlierCall(Case& c, Random& random);

// What a mask holds, but not its shape or type.
void DrawMaskValues(Case& c, Random& random);

struct OptionDraw {
  double chance;  // In a case with an ordinary number of options.
  void (*draw)(Case&, Random&);
};

// The last one adds an earlier call, which copies the rest of the case.
std::span<const OptionDraw> OptionDraws();

}  // namespace attnfuzz
