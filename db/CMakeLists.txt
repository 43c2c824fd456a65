attnfuzz_library(db
  SOURCES corpus.cc database.cc disk.cc finding.cc lookup.cc merge.cc merge_findings.cc merge_results.cc moved_log.cc
          pacer.cc prune.cc recordings.cc run_writer.cc sampler.cc schema.cc sqlite.cc
  USES recordings oracles SQLite::SQLite3)
attnfuzz_embed(db schema.sql schema.inc)
attnfuzz_embed(db results.sql results.inc)
