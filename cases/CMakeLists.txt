attnfuzz_library(cases
  SOURCES attention.cc dtype.cc tensor.cc
          layout/cache.cc layout/common.cc layout/dense.cc layout/frame.cc layout/packed.cc layout/paged.cc
          recipe/case.cc recipe/case_text.cc recipe/domain.cc recipe/field_table.cc recipe/fields.cc recipe/footprint.cc
          recipe/option_fields.cc recipe/restate.cc
          values/crop.cc values/expand.cc values/masks.cc values/noise.cc values/patterns.cc
  USES base PkgConfig::hwy
  # A case must expand to the same bits everywhere, so no multiply may fuse with an add.
  OPTIONS -ffp-contract=off -fno-math-errno -fno-trapping-math)
target_include_directories(cases SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
set_source_files_properties(values/noise.cc PROPERTIES COMPILE_OPTIONS -O3)

attnfuzz_test(cases_test
  SOURCES dtype_test.cc layout/frame_test.cc recipe/case_text_test.cc recipe/domain_test.cc recipe/restate_test.cc
          testing.cc values/patterns_test.cc
  USES cases)
