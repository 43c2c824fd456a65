// Accepted results in a text file, for CI that starts with an empty database. docs/drift.md gives the format.
#pragma once

#include <string>
#include <vector>

#include "history/drift/snapshot.h"

namespace attnfuzz {

// The samples have no Case, so these serve only as the old side of a comparison. Throws InputError.
std::vector<Snapshot> ReadBaseline(const std::string& path);

// Replaces the file whole or not at all. Equal results give equal bytes. Throws InputError.
void WriteBaseline(const std::string& path, std::vector<Snapshot> snapshots);

}  // namespace attnfuzz
