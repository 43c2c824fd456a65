// A recording: the inputs of one call and what a kernel gave back, as docs/recordings.md lays them out.
#pragma once

#include <optional>
#include <string>

#include "cases/recipe/case.h"
#include "recordings/arrays.h"

namespace attnfuzz {

struct Recording {
  Call call;
  Outputs outputs;
  std::string kernel, allow, empty_rows;  // As the metadata gives them, or empty.
  std::optional<std::string> damage;      // What is wrong with the caches that were recorded after the call.
  std::optional<Case> exported_from;      // If its inputs are still that case's.
  std::vector<std::string> ignored;       // The names of the tensors and metadata that were not read.
  bool had_dropout = false;               // For that reason attnfuzz.capture kept only its inputs.
};

enum class Parts { kAll, kInputs /* The output is neither needed nor read. */ };

// Gives arrays their meaning. `overrides` replaces metadata. Throws InputError unless every size and index fits, or
// if the output comes from an option that cannot be judged.
Recording ToRecording(Arrays arrays, const Metadata& overrides = {}, Parts parts = Parts::kAll);

// A hash of all that decides the right answer. Padding, strides and the form do not count.
// With `from_window`, nor do the keys behind every query's window, which freed pages do not keep.
uint64_t HashInputs(const Attention& attention, bool from_window = false);

// The case that describes a recording: `exported_from`, or else one with its sizes and options but other values.
Case CaseOf(const Recording& recording);

// The inputs of a valid case's last call as a recording holds them. `call` is Expand(c).
Arrays ToArrays(const Case& c, const Call& call);

// A tensor with the axes of an output, in the shape that the recording of `call` gives that. It is f64, and
// the rows for spare keys hold `spare`.
Tensor AsRecorded(const Call& call, const Output& output, const Tensor& tensor, double spare = 0);

}  // namespace attnfuzz
