// The process that answers assert_close and reference, so that neither starts one or writes a file.
//
// Private to one release: python/attnfuzz/api/server.py is the other end. A request is a line of JSON on standard
// input:
//   ask       "verdict", "explained" or "answer"
//   bytes     The size of a safetensors recording, which lies at the start of the shared memory
//   settings  {name: [texts]}, as flags would give them
// The reply is a line of JSON too: {"error", "is_ours"}, or a result as `judge --json` gives it, or for an answer
// {"bytes"} of the safetensors that have taken the recording's place.
#pragma once

#include "cli/command.h"

namespace attnfuzz {

inline constexpr std::string_view kServeApi = "--serve-api";  // The descriptor of the shared memory follows it.

// Until standard input ends.
ExitCode ServeApi(int memory);

}  // namespace attnfuzz
