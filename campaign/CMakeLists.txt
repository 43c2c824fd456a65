attnfuzz_library(campaign USES triage ${LIBFUZZER_ARCHIVE} Threads::Threads)
