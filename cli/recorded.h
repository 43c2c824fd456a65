// The verdict on a recorded call, and the answer to one, for the commands and the Python API alike.
#pragma once

#include <string>
#include <vector>

#include "base/json_text.h"
#include "harness/trial.h"
#include "recordings/recording.h"

namespace attnfuzz {

// The settings override what the recording declares.
Rules RulesOf(const Recording& recording, const Settings& settings);

// How much is spent on a failure.
enum class Depth {
  kVerdict,  // Only whether it passes counts, so a large call may fail on a sample of its rows.
  kPrompt,   // On long rows, no more than the call itself takes again.
  kThorough,
};

struct Judged {
  Result result;
  std::vector<std::vector<std::string>> fits;  // Each smallest set of further allowances that explains its error.
  bool fits_untried = false;                   // Some might, but that would take too long to tell.
  bool zeros_are_right = true;                 // Or else an undecided verdict is one that cannot tell.
};

Judged JudgeRecording(const Recording& recording, const Rules& rules, const Settings& settings, Depth depth);

// `shape` is the recording's CaseOf.
json JudgedJson(const Recording& recording, const Case& shape, const Judged& judged);

struct Answer {
  Outputs exact, budget;
  Tensor row_budget;  // Shaped like the LSE.
};

// The budget is infinite wherever nothing is asked: in padding, in undecided rows and in the LSE of an empty row.
Answer AnswerOf(const Attention& attention, const Settings& settings);

// As the tensors `answer`, `budget` and the like, shaped as the recording of `call` has its outputs.
void AddAnswer(const Call& call, const Answer& answer, Arrays& arrays);

}  // namespace attnfuzz
