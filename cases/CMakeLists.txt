attnfuzz_library(cases
  SOURCES attention.cc case.cc case_text.cc crop.cc domain.cc dtype.cc expand.cc field_table.cc fields.cc frame.cc
          json_text.cc limits.cc lower.cc machine.cc masks.cc noise.cc patterns.cc tensor.cc words.cc
          forms/cache.cc forms/common.cc forms/dense.cc forms/packed.cc forms/paged.cc
          files/arrays.cc files/batched.cc files/cann.cc files/contents.cc files/disk.cc files/names.cc files/npy.cc
          files/npz.cc files/reader.cc files/recording.cc files/safetensors.cc files/shelf.cc files/to_arrays.cc
          files/unpack.cc
  USES fmt::fmt nlohmann_json::nlohmann_json PkgConfig::hwy)
target_include_directories(cases SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR} ${MINIZIP_INCLUDE_DIR})
target_link_libraries(cases PRIVATE ${MINIZIP_LIBRARY})
# A case must expand to the same bits everywhere, so no multiply may fuse with an add.
target_compile_options(cases PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math)
set_source_files_properties(noise.cc PROPERTIES COMPILE_OPTIONS -O3)

attnfuzz_test(cases_test
  SOURCES case_text_test.cc domain_test.cc dtype_test.cc files/recording_test.cc frame_test.cc lower_test.cc
          patterns_test.cc testing.cc
  USES cases)
