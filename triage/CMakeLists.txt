attnfuzz_library(triage USES search db)
attnfuzz_test(triage_test SOURCES minimizer_test.cc refusals_test.cc USES triage)
