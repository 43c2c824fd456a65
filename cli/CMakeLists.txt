add_executable(attnfuzz
  drift.cc
  main.cc command.cc
  case_source.cc config.cc finding_text.cc kernel_flags.cc rerun.cc rows.cc sanitize.cc summary.cc text.cc
  findings.cc fuzz.cc kernels.cc minimize.cc query.cc replay.cc repro.cc runs.cc
  report.cc
  export.cc judge.cc oracle_flags.cc
)
target_link_libraries(attnfuzz PRIVATE cluster fuzz history CLI11::CLI11 tomlplusplus::tomlplusplus)
target_compile_options(attnfuzz PRIVATE -O1) # Nothing here is hot, and its libraries are slow to optimize.
set_target_properties(attnfuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_dependencies(attnfuzz attnfuzz-worker cpu_plugin)
add_dependencies(program attnfuzz)
target_sources(attnfuzz PRIVATE bench.cc bisect.cc)
target_sources(attnfuzz PRIVATE merge.cc prune.cc collect_text.cc search_flags.cc slurm.cc)
