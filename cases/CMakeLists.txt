# A case must expand to the same bits everywhere, so no multiply may fuse with an add.
attnfuzz_library(cases USES base PkgConfig::hwy OPTIONS -ffp-contract=off -fno-math-errno -fno-trapping-math)
target_include_directories(cases SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
file(GLOB encodings encodings/*.cc)
list(FILTER encodings EXCLUDE REGEX _test.cc$)
set_source_files_properties(values/noise.cc ${encodings} PROPERTIES COMPILE_OPTIONS -O3)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set_source_files_properties(hash_avx2.cc PROPERTIES COMPILE_OPTIONS -mavx2 SKIP_PRECOMPILE_HEADERS ON)
endif()

attnfuzz_test(cases_test
  SOURCES dtype_test.cc encodings/encoding_test.cc layout/frame_test.cc recipe/case_text_test.cc recipe/domain_test.cc
          recipe/restate_test.cc testing.cc values/patterns_test.cc
  USES cases)
