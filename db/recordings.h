// Between the table _recording and the shelf of recordings/shelf.h.
#pragma once

#include <optional>
#include <string>

#include "cases/recipe/case.h"
#include "db/sqlite.h"

namespace attnfuzz {

// Notes where a shelved recording lies.
void NoteRecording(const Connection& database, uint64_t hash);

// Copies in the recordings of a finding's case, so that it outlives their files.
void KeepRecordings(const Connection& database, const Case& c);

// Drops the copies that no finding needs any more.
void DropUnusedRecordings(const Connection& database);

// Shelves the recordings of a case. Returns what is wrong if one is still not at hand.
std::optional<std::string> FetchRecordings(const Connection& database, const Case& c);

// Takes the paths that the target lacks, and the copies that its findings lack. Returns how many.
int64_t MergeRecordings(const Connection& target, const Connection& source);

}  // namespace attnfuzz
