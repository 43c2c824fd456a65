#pragma once

#include <stdexcept>
#include <string>

namespace attnfuzz {

// Bad usage or input. The message names the cause and, where there is one, the remedy. Exit code 2.
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// attnfuzz's own fault, such as two oracles that disagree. Exit code 3.
struct InternalError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Runs `read`, and puts `source` before the message of an InputError.
template <typename Read>
auto Within(std::string_view source, Read read) {
  try {
    return read();
  } catch (const InputError& error) {
    throw InputError(std::string(source) + ": " + error.what());
  }
}

}  // namespace attnfuzz
