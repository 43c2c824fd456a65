attnfuzz_library(db
  SOURCES database.cc finding.cc lookup.cc run_writer.cc sqlite.cc
  USES cases oracles SQLite::SQLite3)
target_sources(db PRIVATE merge.cc merge_findings.cc merge_results.cc pacer.cc prune.cc)
attnfuzz_embed(db schema.sql schema.inc)
