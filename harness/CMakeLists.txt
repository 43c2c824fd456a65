attnfuzz_library(harness USES cases oracles invariants kernels)
set_source_files_properties(provenance.cc PROPERTIES COMPILE_DEFINITIONS ATTNFUZZ_VERSION="${PROJECT_VERSION}")

attnfuzz_test(harness_test SOURCES settings_test.cc USES harness)
