cmake_minimum_required(VERSION 3.25)
include(cmake/Compiler.cmake)
project(attnfuzz VERSION 1.0.0 LANGUAGES C CXX)

option(ATTNFUZZ_TESTS "Build the unit tests and the benchmark programs" ON)
option(ATTNFUZZ_SANITIZE "Build everything under ASan and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(ATTNFUZZ_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  # Each instruction set is another instrumented copy to compile. On x86 this leaves AVX2 and the portable one.
  add_compile_definitions("HWY_BROKEN_TARGETS=((HWY_AVX2-1)|HWY_SSE4|HWY_SSSE3)")
  add_link_options(-fsanitize=address,undefined)
endif()

include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)
include(cmake/Cuda.cmake)

foreach(folder base cases recordings oracles kernels harness db search triage campaign emit targets history cluster cli)
  add_subdirectory(${folder})
endforeach()

if(ATTNFUZZ_TESTS)
  add_subdirectory(tests/cuda_driver)
  add_subdirectory(tests/readers)
endif()

include(cmake/Install.cmake)
