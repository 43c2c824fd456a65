#pragma once

#include <stdexcept>

namespace attnfuzz {

// Bad usage or input. The message names the cause and, where there is one, the remedy. Exit code 2.
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// attnfuzz's own fault, such as two oracles that disagree. Exit code 3.
struct InternalError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace attnfuzz
