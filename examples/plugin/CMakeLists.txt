# cmake -S . -B build -DCMAKE_PREFIX_PATH="$(attnfuzz --prefix)" && cmake --build build && ctest --test-dir build
cmake_minimum_required(VERSION 3.18)
project(naive_attention C)

find_package(attnfuzz 1.0 REQUIRED)

add_library(naive MODULE naive.c)
target_compile_features(naive PRIVATE c_std_99)
target_link_libraries(naive PRIVATE attnfuzz::plugin m)
set_target_properties(naive PROPERTIES PREFIX "")

enable_testing()
add_test(NAME fuzz COMMAND attnfuzz::attnfuzz fuzz -k $<TARGET_FILE:naive> --runs 300)
