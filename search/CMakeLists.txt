attnfuzz_library(search USES harness)
attnfuzz_test(search_test SOURCES combinations_test.cc generator_test.cc shares_test.cc USES search)
