# The program finds its workers, kernels, Python package and suites here, relative to its own file.
set(ATTNFUZZ_RESOURCES ${PROJECT_BINARY_DIR}/lib/attnfuzz)
file(MAKE_DIRECTORY ${ATTNFUZZ_RESOURCES}/kernels)
foreach(folder python corpus)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${ATTNFUZZ_RESOURCES}/${folder} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/kernels/include ${PROJECT_BINARY_DIR}/include SYMBOLIC)

# All that a user needs: the program, its worker and the bundled kernels. The first leaves out the CUDA modules.
add_custom_target(cpu_program)
add_custom_target(program)
add_dependencies(program cpu_program)

# Compiles the heavy headers once for all the targets of a `kind`. They must have the same options, which follow it.
function(attnfuzz_precompile target kind)
  target_compile_options(${target} PRIVATE ${ARGN} -fPIC "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
  get_property(first GLOBAL PROPERTY ATTNFUZZ_FIRST_${kind})
  if(first)
    target_precompile_headers(${target} REUSE_FROM ${first})
  else()
    set_property(GLOBAL PROPERTY ATTNFUZZ_FIRST_${kind} ${target})
    target_precompile_headers(${target} PRIVATE ${PROJECT_SOURCE_DIR}/base/precompiled.h
                              "$<$<STREQUAL:${kind},test>:<gmock/gmock.h$<ANGLE-R>>")
  endif()
endfunction()

# One library per folder, of all its sources unless SOURCES names them. USES lists what it may call: the linker rejects
# any other folder. Optimizing takes half of the time to compile, so a COLD library, in which no command spends its
# time, goes without.
function(attnfuzz_library name)
  cmake_parse_arguments(ARG COLD "" "SOURCES;USES;OPTIONS" ${ARGN})
  if(NOT ARG_SOURCES)
    file(GLOB_RECURSE ARG_SOURCES CONFIGURE_DEPENDS *.cc)
    list(FILTER ARG_SOURCES EXCLUDE REGEX "(_test|_benchmark|/testing)\\.cc$")
  endif()
  add_library(${name} STATIC ${ARG_SOURCES})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/include)
  target_link_libraries(${name} PUBLIC ${ARG_USES} fmt::fmt nlohmann_json::nlohmann_json)
  if(ARG_OPTIONS)
    attnfuzz_precompile(${name} ${name} ${ARG_OPTIONS})
  elseif(ARG_COLD OR ATTNFUZZ_SANITIZE)
    attnfuzz_precompile(${name} cold -O0)
  else()
    attnfuzz_precompile(${name} usual)
  endif()
endfunction()

# A family of bundled kernels: `-k family.name` loads the kernel `name` from kernels/family.so.
function(attnfuzz_plugin family)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  add_library(${family}_plugin MODULE ${ARG_SOURCES})
  target_include_directories(${family}_plugin PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/include)
  target_link_libraries(${family}_plugin PRIVATE ${ARG_USES})
  add_dependencies(cpu_program ${family}_plugin)
  set_target_properties(${family}_plugin PROPERTIES PREFIX "" OUTPUT_NAME ${family} CXX_VISIBILITY_PRESET hidden
                                                    LIBRARY_OUTPUT_DIRECTORY ${ATTNFUZZ_RESOURCES}/kernels)
endfunction()

function(attnfuzz_test name)
  if(ATTNFUZZ_TESTS)
    cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
    add_executable(${name} ${ARG_SOURCES})
    target_link_libraries(${name} PRIVATE ${ARG_USES} fmt::fmt GTest::gmock GTest::gtest_main)
    target_compile_definitions(${name} PRIVATE ATTNFUZZ_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
    attnfuzz_precompile(${name} test -O0)
    add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  endif()
endfunction()

function(attnfuzz_benchmark name)
  if(ATTNFUZZ_TESTS)
    cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
    add_executable(${name} ${ARG_SOURCES})
    target_link_libraries(${name} PRIVATE ${ARG_USES} benchmark::benchmark)
  endif()
endfunction()

# Turns a text file into a string literal that the target's sources get with #include "folder/<output>".
function(attnfuzz_embed target input output)
  cmake_path(ABSOLUTE_PATH input)
  file(READ ${input} text)
  file(CONFIGURE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/${output} CONTENT "R\"embedded(@text@)embedded\"" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${input})
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR})
endfunction()
