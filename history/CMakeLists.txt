# Each part adds its sources to the one library.
attnfuzz_library(history SOURCES entries.cc USES harness db)
foreach(part drift bench bisect report)
  add_subdirectory(${part})
endforeach()
