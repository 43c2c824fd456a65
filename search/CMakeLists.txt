attnfuzz_library(search USES harness)
attnfuzz_test(search_test SOURCES generator_test.cc USES search)
