// Finds recordings on disk and reads them, whatever their format. Throws InputError, which names the file.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/paths.h"
#include "recordings/recording.h"

namespace attnfuzz {

struct ReadOptions {
  Metadata overrides;
  std::vector<std::string> ignored;  // Names to read as if they were absent.
  Parts parts = Parts::kAll;
  // Files that hold `out` and `lse`: .npy, or raw for a CANN folder. A relative name is tried in the recording's own
  // folder first, then in the working folder.
  std::string output, lse;
  bool several = false;                 // Recordings cannot share a result, so each must have its own inside it.
  std::string cann;                     // The ten arguments, in place of args.txt.
  std::optional<bool> lse_heads_first;  // The order of a raw LSE. By default [H, T] for golden_gpu_lse.bin alone.
};

// Whether the name is that of a file that holds a whole recording.
bool IsRecordingFile(const fs::path& path);

struct FoundRecordings {
  std::vector<fs::path> recordings;  // In order. Never empty.
  std::vector<fs::path> left_out;    // The files that are no part of any.
};

// `path` itself if it is a recording, or else the recordings below that folder.
FoundRecordings FindRecordings(const fs::path& path);

Recording ReadRecording(const fs::path& path, const ReadOptions& options = {});

}  // namespace attnfuzz
