# Builds outside the attnfuzz tree: cmake -S . -B build -DATTNFUZZ_INCLUDE_DIR=<the folder of attnfuzz_plugin.h>
cmake_minimum_required(VERSION 3.18)
project(naive_attention C)

find_path(ATTNFUZZ_INCLUDE_DIR attnfuzz_plugin.h HINTS ${PROJECT_SOURCE_DIR}/../../kernels/include REQUIRED)

add_library(naive MODULE naive.c)
target_compile_features(naive PRIVATE c_std_99)
target_include_directories(naive PRIVATE ${ATTNFUZZ_INCLUDE_DIR})
target_link_libraries(naive PRIVATE m)
set_target_properties(naive PROPERTIES PREFIX "")
