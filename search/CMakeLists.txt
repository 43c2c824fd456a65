attnfuzz_library(search SOURCES draws.cc feedback.cc generator.cc USES harness)
attnfuzz_test(search_test SOURCES generator_test.cc USES search)
