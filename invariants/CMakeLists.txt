attnfuzz_library(invariants USES cases)

attnfuzz_test(invariants_test SOURCES invariants_test.cc ../cases/testing.cc USES invariants oracles)
