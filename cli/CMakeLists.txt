file(GLOB sources CONFIGURE_DEPENDS *.cc */*.cc)
add_executable(attnfuzz ${sources})
target_link_libraries(attnfuzz PRIVATE cluster emit history CLI11::CLI11 tomlplusplus::tomlplusplus)
target_compile_options(attnfuzz PRIVATE -O1) # Nothing here is hot, and its libraries are slow to optimize.
set_target_properties(attnfuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(attnfuzz attnfuzz-worker cpu_plugin)
add_dependencies(program attnfuzz)
