# For tests/test_fields.py.
add_executable(field_witnesses witnesses.cc)
target_link_libraries(field_witnesses PRIVATE triage)
attnfuzz_precompile(field_witnesses cold -O0)
set_target_properties(field_witnesses PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
