// Printing the rows of a query.
#pragma once

#include "db/sqlite.h"

namespace attnfuzz {

enum class RowFormat { kTable, kCsv, kJson };

// CSV and JSON are streamed, so they take any number of rows.
void PrintRows(Statement& statement, RowFormat format);

}  // namespace attnfuzz
