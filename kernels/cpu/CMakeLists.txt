set(sources flash.cc flash_backward.cc math.cc plugin.cc tile.cc tile_backward.cc)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
# For programs that compile the kernels in. They define attnfuzz_get_plugin and need only Highway.
set(CPU_KERNEL_SOURCES ${sources} CACHE INTERNAL "The sources of the cpu plugin")

# Compiled once for the plugin, its test and its benchmark.
add_library(cpu_kernels OBJECT ${sources})
target_include_directories(cpu_kernels PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/include)
target_link_libraries(cpu_kernels PUBLIC PkgConfig::hwy)
set_target_properties(cpu_kernels PROPERTIES CXX_VISIBILITY_PRESET hidden)
if(NOT ATTNFUZZ_SANITIZE)
  target_compile_options(cpu_kernels PRIVATE -O3)
endif()

attnfuzz_plugin(cpu USES cpu_kernels)
attnfuzz_benchmark(flash_benchmark SOURCES flash_benchmark.cc USES cpu_kernels kernels)

if(ATTNFUZZ_TESTS)
  attnfuzz_library(direct_run SOURCES ../common/direct_run.cc USES kernels oracles) # The zoo's test uses it too.
endif()
attnfuzz_test(cpu_test SOURCES cpu_test.cc USES cpu_kernels direct_run)
