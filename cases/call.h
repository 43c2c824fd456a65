#pragma once

#include <map>
#include <string>

#include "cases/attention.h"
#include "cases/layout/storage.h"

namespace attnfuzz {

// Keywords of the kernel's own. Each value is the JSON text of a number, a boolean, null or a string.
using Params = std::map<std::string, std::string>;

// The tensors that a case expands to, or that a file holds.
struct Call {
  Attention attention;
  Storage storage;
  Params params;

  // What the codes were made from, where a case has them: the new tokens of an append, and the other side of what
  // quantization costs.
  struct Unquantized {
    Tensor q, k, v;
    bool is_source = true;  // Or else a recording had only the codes, and these are their values.
  } unquantized;
};

}  // namespace attnfuzz
