# find_package(attnfuzz) gives:
#
#   attnfuzz::plugin     The include path of attnfuzz_plugin.h. A plugin links to nothing.
#   attnfuzz::attnfuzz   The program, as for add_test(NAME fuzz COMMAND attnfuzz::attnfuzz fuzz -k $<TARGET_FILE:mine>).
if(NOT TARGET attnfuzz::plugin)
  get_filename_component(attnfuzz_PREFIX "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(attnfuzz::plugin INTERFACE IMPORTED)
  set_target_properties(attnfuzz::plugin PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${attnfuzz_PREFIX}/include")
  add_executable(attnfuzz::attnfuzz IMPORTED)
  if(EXISTS "${attnfuzz_PREFIX}/bin/attnfuzz")
    set_target_properties(attnfuzz::attnfuzz PROPERTIES IMPORTED_LOCATION "${attnfuzz_PREFIX}/bin/attnfuzz")
  else() # A build folder.
    set_target_properties(attnfuzz::attnfuzz PROPERTIES IMPORTED_LOCATION "${attnfuzz_PREFIX}/attnfuzz")
  endif()
endif()
