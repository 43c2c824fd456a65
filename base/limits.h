// Every limit on what users give us, as docs/limits.md states them. Past one comes an InputError that names it, before
// the memory is taken.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace attnfuzz {

namespace limits {

inline constexpr int64_t kTensorBytes = int64_t{1} << 33;

// A case.
inline constexpr double kLength = 0x1p30;  // Of any one size.
inline constexpr double kHeadDim = 0x1p16;
inline constexpr double kPageSize = 0x1p20;
inline constexpr double kElements = 0x1p30;  // In a tensor, with its sequences padded to the longest.
inline constexpr double kScores = 0x1p42;    // In all of its calls.
inline constexpr double kFootprint = 0x1p36;
inline constexpr size_t kLengths = 1 << 18;  // In q_lens or kv_lens.
inline constexpr size_t kSteps = 1 << 16;
inline constexpr size_t kEarlierCalls = 1024;

// Text.
inline constexpr size_t kTextBytes = 1 << 28;
inline constexpr size_t kCaseBytes = 1 << 22;
inline constexpr size_t kObjects = 1 << 22;      // In a file of cases.
inline constexpr size_t kConfigBytes = 1 << 16;  // The TOML parser recurses once for each dot in a key.
inline constexpr size_t kKnownBytes = 1 << 20;
inline constexpr size_t kClauses = 4096;
inline constexpr int kNesting = 16;
inline constexpr size_t kMembers = 1000;  // Of a JSON object, an archive or a folder of arrays.

// Recordings.
inline constexpr size_t kFileBytes = size_t{1} << 34;    // Also of an archive, unpacked.
inline constexpr size_t kHeaderBytes = 1 << 20;          // Also of metadata.
inline constexpr int64_t kKeptRecordingBytes = 1 << 28;  // A larger one is not copied into the database.
// An empty array takes no room in a file, but its other axes still cost loops and tables.
inline constexpr int64_t kEmptySpan = 1 << 24;

}  // namespace limits

// "1.5 GiB".
std::string BytesText(double bytes);

// The start of a user's text, short enough to quote in a message.
std::string Excerpt(std::string_view text);

// Each throws InputError if `what`, or the regular file at `path`, is larger than `limit`.
void CheckBytes(std::string_view what, size_t bytes, size_t limit);
void CheckFileBytes(const std::string& path, size_t limit);

// Throws InputError if the need is more than all the memory of the machine, its cgroup or `ulimit -v`. What other
// processes hold does not count, so that the answer is the same all night.
void CheckMemory(std::string_view what, double bytes);

// What to say of a std::bad_alloc.
std::string OutOfMemoryText();

}  // namespace attnfuzz
