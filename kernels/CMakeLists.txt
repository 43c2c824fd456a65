attnfuzz_library(kernels SOURCES worker/arena_mapping.cc plugin.cc wire.cc USES cases ${CMAKE_DL_LIBS})

add_executable(attnfuzz-worker worker/main.cc worker/coverage.cc worker/device.cc worker/device_api.cc
                               worker/device_memory.cc)
target_link_libraries(attnfuzz-worker PRIVATE kernels)
attnfuzz_precompile(attnfuzz-worker usual)
target_link_options(attnfuzz-worker PRIVATE "LINKER:--export-dynamic-symbol=__sanitizer_cov_*"
                                            "LINKER:--export-dynamic-symbol=__sancov_*")
set_target_properties(attnfuzz-worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${ATTNFUZZ_RESOURCES})

foreach(family cpu zoo ggml cuda)
  add_subdirectory(${family})
endforeach()
