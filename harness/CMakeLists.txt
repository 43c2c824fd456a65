attnfuzz_library(harness
  SOURCES answer.cc catalog.cc entry.cc git.cc gpu_memory.cc identity.cc interrupt.cc kernel.cc process.cc provenance.cc
          sanitizer.cc settings.cc trial.cc worker.cc
  USES cases oracles kernels)
set_source_files_properties(provenance.cc PROPERTIES COMPILE_DEFINITIONS ATTNFUZZ_VERSION="${PROJECT_VERSION}")

attnfuzz_test(harness_test SOURCES settings_test.cc USES harness)
