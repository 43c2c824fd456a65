// What an emitted program does, apart from its language.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "harness/trial.h"

namespace attnfuzz {

struct ScriptTensor {
  std::string name;
  Tensor view;        // Its type, shape and strides. It has no data.
  int64_t at = 0;     // Bytes from the start of memory.
  int64_t first = 0;  // The index on axis 0 at which `values` begin: a pool of far pages holds nothing before it.
  Tensor values;      // Row-major, without the repeats of stride 0. Absent for an output.
};

inline constexpr double kAnyFiniteError = 1e300;
inline constexpr int64_t kMaxAnswerElements = 1 << 13;  // Doubles do not compress, so a larger answer is cut down.

// What some rows of an output must hold. A row is numbered by its place in the row-major output.
// A budget of infinity asks for a finite number, and an exact value of NaN for NaN.
struct ScriptAnswer {
  std::vector<int64_t> rows;
  std::vector<double> exact, budget;
  std::vector<double> row_budget;  // For the length of each row's error. Empty where no row has one.
};

// Rows of an output that must have the same bits in two calls. Whichever comes first keeps them for the other.
struct SharedRows {
  OutputId output;
  int64_t place;  // Where they are kept among Script::shared_numbers, after one that says whether they are there.
  int64_t width;
  std::vector<int64_t> rows;
};

struct ScriptCall {
  Step::Check check;
  Call call;                     // As the kernel gets it.
  std::vector<int64_t> extents;  // The begin and end of each run of memory that holds tensors and their guards.
  std::vector<ScriptTensor> tensors;

  std::array<ScriptAnswer, kOutputCount> answers;
  std::vector<int64_t> nan_rows;    // Each must show a NaN.
  std::optional<double> rms_limit;  // On the errors in `out`, over its finite budgets above 0.
  // The values of the codes that a kernel appended to K and V, row-major. The answers are for these.
  std::vector<double> appended;
  bool partial = false;  // The answers leave out rows that could be judged.

  std::vector<SharedRows> shared;
  std::string relation;  // Relative::text, if it is one.
  bool needs_fresh_process = false;
};

struct Script {
  std::vector<std::string> heading;  // Lines for the first comment, safe to put there.
  std::deque<ScriptCall> calls;
  int64_t bytes = 0;  // Of memory, which every call uses in turn.
  int64_t repeats = 1, seconds = 0, shared_numbers = 0;

  // The optional parts that the templates test for: "memory", "unwritten", "append", "hang", "crash", "exit", "flaky",
  // "refused", "far", "invalid", "bytes", "nan-rows", "row-budget", "rms", "backward", "same-bits" and "fresh". An
  // append to a quantized cache has "own-append" in place of "append", with "same-codes", "own-scales", "v-in-k", the
  // name of its encoding, and its kind: "byte-codes", "held-scales" or "fp4".
  std::set<std::string> features;
};

std::string PythonProgram(const Script& script, Kernel& kernel);
std::string CppProgram(const Script& script, const Kernel& kernel, const std::string& file);

}  // namespace attnfuzz
