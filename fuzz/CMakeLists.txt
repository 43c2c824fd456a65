attnfuzz_library(fuzz
  SOURCES campaign.cc causes.cc channel.cc draws.cc emit.cc emit_cpp.cc emit_python.cc emit_text.cc error_map.cc
          feedback.cc fits.cc generator.cc inheritance.cc job.cc known.cc minimizer.cc needs.cc reading.cc refusals.cc
          regions.cc report.cc reproducer.cc retry.cc search.cc subject.cc triage.cc
  USES harness db ${LIBFUZZER_ARCHIVE} Threads::Threads)
target_link_libraries(fuzz PRIVATE ZLIB::ZLIB)
attnfuzz_embed(fuzz emit_python.in emit_python.inc)
attnfuzz_embed(fuzz emit_cpp.in emit_cpp.inc)
attnfuzz_embed(fuzz ../kernels/include/attnfuzz_plugin.h attnfuzz_plugin.inc)

attnfuzz_test(fuzz_test SOURCES generator_test.cc minimizer_test.cc refusals_test.cc USES fuzz)

if(ATTNFUZZ_TESTS)
  add_executable(grid_baseline grid_baseline.cc)
  target_link_libraries(grid_baseline PRIVATE harness)
  set_target_properties(grid_baseline PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()

add_subdirectory(targets)
