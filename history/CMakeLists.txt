attnfuzz_library(history COLD USES harness db benchmark::benchmark)
# These compute, or are timed.
set_source_files_properties(bench/calibration.cc drift/compare.cc drift/shifts.cc drift/slices.cc
                            PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
foreach(file page.css charts.js page.js)
  attnfuzz_embed(history report/${file} report/${file}.inc)
endforeach()
attnfuzz_test(history_test SOURCES drift/shifts_test.cc USES history)
