set(switched backward.cc core.cc launch.cc memory.cc quantized.cc schedule.cc softmax.cc visibility.cc)
attnfuzz_plugin(zoo SOURCES ${switched} loops.cc plugin.cc)
set_source_files_properties(loops.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

# Edge counters for the search, in the files that branch. fuzzer-no-link also stops the optimizer from folding nested
# conditions into one edge; its other instrumentation is switched off again.
if(CMAKE_CXX_COMPILER_ID MATCHES Clang AND NOT ATTNFUZZ_SANITIZE)
  set(counters -fsanitize=fuzzer-no-link -fsanitize-coverage=inline-8bit-counters
               -fno-sanitize-coverage=trace-cmp,indirect-calls,stack-depth,pc-table)
  set_source_files_properties(${switched} PROPERTIES COMPILE_OPTIONS "${counters}")
endif()

# The test loads the plugin itself, and so needs the worker's coverage hooks.
attnfuzz_test(zoo_test SOURCES zoo_test.cc ../worker/coverage.cc USES direct_run)
if(ATTNFUZZ_TESTS)
  add_dependencies(zoo_test zoo_plugin)
  target_compile_definitions(zoo_test PRIVATE ZOO_PLUGIN="$<TARGET_FILE:zoo_plugin>")
  target_link_options(zoo_test PRIVATE "LINKER:--export-dynamic-symbol=__sanitizer_cov_*"
                                       "LINKER:--export-dynamic-symbol=__sancov_*")
endif()
