set(commands bench.cc bisect.cc cases.cc completion.cc drift.cc export.cc findings.cc fuzz.cc judge.cc kernels.cc merge.cc
             minimize.cc prune.cc query.cc replay.cc report.cc repro.cc runs.cc slurm.cc)
set(input case_source.cc command.cc config.cc kernel_flags.cc oracle_flags.cc rerun.cc sanitize.cc search_flags.cc)
set(output checks.cc collect_text.cc finding_text.cc junit.cc markdown.cc progress.cc rows.cc summary.cc summary_text.cc
           text.cc)
add_executable(attnfuzz main.cc ${commands} ${input} ${output})
target_link_libraries(attnfuzz PRIVATE cluster fuzz history CLI11::CLI11 tomlplusplus::tomlplusplus)
target_compile_options(attnfuzz PRIVATE -O1) # Nothing here is hot, and its libraries are slow to optimize.
set_target_properties(attnfuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(attnfuzz attnfuzz-worker cpu_plugin)
add_dependencies(program attnfuzz)
