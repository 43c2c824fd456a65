// The right gradients of a call, and the most that a kernel's declared roundings can move them.
#pragma once

#include "oracles/oracle.h"

namespace attnfuzz {

// Fills in the `wanted` ones. `forward` has all the rows of the key heads to judge, and gives the allowances.
void ExpectGradients(const Attention& attention, const Expected& forward, OutputSet wanted,
                     const OracleOptions& options, std::array<ExpectedGradient, kOutputCount>& gradients);

// An element of a gradient: batch, head, token and channel, or the head alone for the sinks.
struct GradientElement {
  OutputId output;
  std::array<int64_t, 4> index;
};

// One query and one key that it sees, or its sink.
struct GradientTerm {
  size_t row;  // In Expected::rows.
  int64_t key;
  double bias;
};

// Those that an element sums over, in the order of the rows and keys. Its budget must be finite.
std::vector<GradientTerm> TermsOf(const Attention& attention, const Expected& expected, const GradientElement& element);

// Recomputes an element in multiprecision, from the forward pass as `expected` has it. Throws as Audit does.
void AuditGradient(const Attention& attention, const Expected& expected, const GradientElement& element);

// As AuditWork.
double AuditWork(const Attention& attention, const GradientElement& element);

}  // namespace attnfuzz
