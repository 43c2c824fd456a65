// The schema, and the way to it from an older one.
#pragma once

#include "db/sqlite.h"
#include "oracles/record.h"

namespace attnfuzz {

inline constexpr int64_t kApplicationId = 0x6174667A;  // "atfz"
inline constexpr int64_t kSchemaVersion = 5;
static_assert(std::tuple_size_v<FigureList> == 27, "Other figures make another version of the schema");

// Makes the schema in an empty file, or upgrades an older one. That is one transaction, and rewrites no result. Throws
// InputError while a run of an older release is writing to the file.
void UpgradeSchema(const Connection& database);

// Lets this connection read an older schema as the present one, and leaves the file as it is.
void ShowAsPresentSchema(const Connection& database);

// The columns of an Outcome in _fuzzed and _pinned, separated by commas, and its way into and out of them.
std::string OutcomeColumns(bool with_gradients = true);
Statement& BindOutcome(Statement& statement, const Outcome& outcome, bool with_gradients = true);
Outcome ReadOutcome(const Statement& row, int first);

// The columns that stand before those.
inline const std::string kFuzzedColumns =
    "key, entry, terms, lists, case_id, dtype, batch, q_heads, kv_heads, q_len, kv_len, head_dim, causal, scale, "
    "seed, ";
inline const std::string kPinnedColumns = "entry, sequence, case_id, file, ";

}  // namespace attnfuzz
