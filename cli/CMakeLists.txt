attnfuzz_library(cli COLD USES cluster emit history CLI11::CLI11 pugixml::pugixml tomlplusplus::tomlplusplus)

# Of an inline function, the linker keeps the first copy. So the optimized libraries come first, and whole. Nor may
# shared libraries be given the other copies.
set(objects base cases oracles kernels harness search triage campaign db recordings)
list(TRANSFORM objects REPLACE ".+" "$<TARGET_OBJECTS:\\0>")
add_executable(attnfuzz ${objects})
target_link_libraries(attnfuzz PRIVATE cli)
target_link_options(attnfuzz PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(attnfuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(attnfuzz attnfuzz-worker cpu_plugin)
add_dependencies(cpu_program attnfuzz)
