#pragma once

#include <fmt/format.h>

#include <stdexcept>

namespace attnfuzz {

// Takes a message as it is, or else a format and its arguments.
struct FormattedError : std::runtime_error {
  using std::runtime_error::runtime_error;

  template <typename First, typename... Rest>
  FormattedError(fmt::format_string<First, Rest...> format, First&& first, Rest&&... rest)
      : std::runtime_error(fmt::format(format, std::forward<First>(first), std::forward<Rest>(rest)...)) {}
};

// Bad usage or input. The message names the cause and, where there is one, the remedy. Exit code 2.
struct InputError : FormattedError {
  using FormattedError::FormattedError;
};

// attnfuzz's own fault, such as two oracles that disagree. Exit code 3.
struct InternalError : FormattedError {
  using FormattedError::FormattedError;
};

// Runs `read`, and puts `source` before the message of an InputError.
template <typename Read>
auto Within(std::string_view source, Read read) {
  try {
    return read();
  } catch (const InputError& error) {
    throw InputError("{}: {}", source, error.what());
  }
}

}  // namespace attnfuzz
