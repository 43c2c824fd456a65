attnfuzz_library(campaign USES triage ${LIBFUZZER_ARCHIVE} Threads::Threads)
attnfuzz_benchmark(supervisor_benchmark SOURCES supervisor_benchmark.cc USES campaign)
