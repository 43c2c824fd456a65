if(ATTNFUZZ_TESTS)
  foreach(tool grid_baseline quantized_baseline vocabulary)
    add_executable(${tool} ${tool}.cc)
    target_link_libraries(${tool} PRIVATE harness recordings)
    attnfuzz_precompile(${tool} usual)
    set_target_properties(${tool} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  endforeach()
endif()

if(NOT CMAKE_CXX_COMPILER_ID MATCHES Clang)
  message(STATUS "Leaving out the libFuzzer targets fuzz_*, which take clang")
  return()
endif()

set(sanitizers -fsanitize=address,undefined,fuzzer -fno-sanitize-recover=all)

# Only the kernel and the code round its call are instrumented. The oracle and the generator are the program's own.
add_library(fuzz_target OBJECT in_process.cc target.cc ${CPU_KERNEL_SOURCES})
target_link_libraries(fuzz_target PUBLIC campaign PkgConfig::hwy)
# Tracing comparisons serves libFuzzer's byte mutations, which the custom mutator replaces.
target_compile_options(fuzz_target PRIVATE -O1 -g1 ${sanitizers} -fno-sanitize-coverage=trace-cmp)
# Each instruction set is another instrumented copy to compile. A CPU older than AVX2 gets the portable one.
set_source_files_properties(${CPU_KERNEL_SOURCES} PROPERTIES COMPILE_DEFINITIONS
                                                             "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4)")

foreach(target sdpa:dense,padded decode:decode cache:cache paged:packed,paged sparse:sparse)
  string(REPLACE : ";" target ${target})
  list(POP_FRONT target name forms)
  add_executable(fuzz_${name} forms.cc)
  target_compile_definitions(fuzz_${name} PRIVATE ATTNFUZZ_FORMS="${forms}")
  target_link_libraries(fuzz_${name} PRIVATE fuzz_target)
  target_link_options(fuzz_${name} PRIVATE ${sanitizers} "LINKER:--export-dynamic-symbol=__sanitizer_cov_*"
                                           "LINKER:--export-dynamic-symbol=__sancov_*")
  set_target_properties(fuzz_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
