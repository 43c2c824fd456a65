# The program finds its workers, kernels, Python package and suites here, relative to its own file.
set(ATTNFUZZ_RESOURCES ${PROJECT_BINARY_DIR}/lib/attnfuzz)
file(MAKE_DIRECTORY ${ATTNFUZZ_RESOURCES}/kernels)
foreach(folder python corpus)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${ATTNFUZZ_RESOURCES}/${folder} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/kernels/include ${PROJECT_BINARY_DIR}/include SYMBOLIC)

# All that a user needs: the program, its worker and the bundled kernels.
add_custom_target(program)

# One library per folder. USES lists what it may call: the linker rejects any other folder.
function(attnfuzz_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/include)
  target_link_libraries(${name} PUBLIC ${ARG_USES})
endfunction()

# A family of bundled kernels: `-k family.name` loads the kernel `name` from kernels/family.so.
function(attnfuzz_plugin family)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  add_library(${family}_plugin MODULE ${ARG_SOURCES})
  target_include_directories(${family}_plugin PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/include)
  target_link_libraries(${family}_plugin PRIVATE ${ARG_USES})
  add_dependencies(program ${family}_plugin)
  set_target_properties(${family}_plugin PROPERTIES PREFIX "" OUTPUT_NAME ${family} CXX_VISIBILITY_PRESET hidden
                                                    LIBRARY_OUTPUT_DIRECTORY ${ATTNFUZZ_RESOURCES}/kernels)
endfunction()

function(attnfuzz_test name)
  if(ATTNFUZZ_TESTS)
    cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
    add_executable(${name} ${ARG_SOURCES})
    target_link_libraries(${name} PRIVATE ${ARG_USES} GTest::gmock GTest::gtest_main)
    target_compile_definitions(${name} PRIVATE ATTNFUZZ_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
    target_compile_options(${name} PRIVATE -O0) # Test bodies are not hot, and this halves their build time.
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
