# Each part adds its sources to the one library.
attnfuzz_library(history SOURCES entries.cc USES harness db)
foreach(part drift bench bisect report)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${part}/CMakeLists.txt)
    add_subdirectory(${part})
  endif()
endforeach()
