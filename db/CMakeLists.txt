attnfuzz_library(db USES recordings oracles invariants SQLite::SQLite3)
attnfuzz_embed(db schema.sql schema.inc)
attnfuzz_embed(db results.sql results.inc)
attnfuzz_test(db_test SOURCES schema_test.cc USES db)
