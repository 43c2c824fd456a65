# scripts/sanitize builds `sanitized` and runs it through ctest: the unit tests, and a fuzzer for each reader.
set(sources fuzzer.cc ${PROJECT_SOURCE_DIR}/cli/flags/config.cc ${PROJECT_SOURCE_DIR}/history/drift/baseline.cc)
if(NOT ATTNFUZZ_SANITIZE)
  # Never built, but this puts it in compile_commands.json for the linter.
  add_library(readers_fuzzer OBJECT EXCLUDE_FROM_ALL fuzzer.cc)
  target_link_libraries(readers_fuzzer PRIVATE campaign)
  return()
endif()

add_executable(readers_fuzzer ${sources})
target_link_libraries(readers_fuzzer PRIVATE campaign tomlplusplus::tomlplusplus)
target_compile_options(readers_fuzzer PRIVATE -O0 -fsanitize=fuzzer-no-link)
target_link_options(readers_fuzzer PRIVATE -fsanitize=fuzzer)
set_target_properties(readers_fuzzer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The portable target of Highway 1.0 casts a NaN to an integer inside its own conversions.
target_compile_options(cpu_kernels PRIVATE -fno-sanitize=float-cast-overflow)

# Coverage is for the parsers alone, since it would slow the arithmetic of every test.
file(GLOB parsers ${PROJECT_SOURCE_DIR}/recordings/*.cc)
list(FILTER parsers EXCLUDE REGEX _test)
foreach(name base/json_text base/words cases/recipe/case_text cases/recipe/domain harness/settings triage/known)
  list(APPEND parsers ${PROJECT_SOURCE_DIR}/${name}.cc)
endforeach()
set_source_files_properties(${parsers} TARGET_DIRECTORY base cases recordings harness triage
                            PROPERTIES COMPILE_OPTIONS "-O0;-fsanitize=fuzzer-no-link" SKIP_PRECOMPILE_HEADERS ON)

add_custom_target(sanitized)
add_dependencies(sanitized readers_fuzzer)
set(folders ${PROJECT_SOURCE_DIR})
while(folders)
  list(POP_FRONT folders folder)
  get_property(inner DIRECTORY ${folder} PROPERTY SUBDIRECTORIES)
  list(APPEND folders ${inner})
  get_property(targets DIRECTORY ${folder} PROPERTY BUILDSYSTEM_TARGETS)
  list(FILTER targets INCLUDE REGEX "_test$")
  foreach(target ${targets})
    add_dependencies(sanitized ${target})
  endforeach()
endwhile()

# Each starts from its seeds alone and runs a fixed number of inputs. One that fails is left in this build folder.
file(GLOB readers RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/seeds CONFIGURE_DEPENDS seeds/*)
foreach(reader ${readers})
  file(GLOB seeds CONFIGURE_DEPENDS seeds/${reader}/*)
  list(JOIN seeds , seeds)
  add_test(NAME fuzz_${reader}_reader
           COMMAND readers_fuzzer -seed=1 -runs=10000 -max_total_time=10 -max_len=4096 -timeout=30 -malloc_limit_mb=512
                   -verbosity=0 -seed_inputs=${seeds} -artifact_prefix=${PROJECT_BINARY_DIR}/${reader}-)
  set_tests_properties(fuzz_${reader}_reader PROPERTIES ENVIRONMENT ATTNFUZZ_READER=${reader})
endforeach()
