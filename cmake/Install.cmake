# `cmake --install build --prefix DIR` gives a tree that can be moved as a whole. Its components:
#
#   program    bin/attnfuzz, lib/attnfuzz, the header and the CMake package. The default.
#   libraries  The shared libraries that the other two need, apart from glibc, libstdc++ and libgcc, with their licences.
#   checks     The CUDA test and benchmark programs, and the emulated driver and modules.

set(resources lib/attnfuzz) # The program looks here on every system, so GNUInstallDirs has no say.
set(libraries ${resources}/libraries)

function(attnfuzz_targets_under directory result)
  get_directory_property(targets DIRECTORY ${directory} BUILDSYSTEM_TARGETS)
  get_directory_property(children DIRECTORY ${directory} SUBDIRECTORIES)
  foreach(child ${children})
    attnfuzz_targets_under(${child} more)
    list(APPEND targets ${more})
  endforeach()
  set(${result} ${targets} PARENT_SCOPE)
endfunction()

# The target looks for its libraries in the tree first, and then where they were at build time. It is linked that way from
# the start: to make room for another path, CMake would add empty entries, which the loader reads as the working folder.
function(attnfuzz_install target destination component)
  file(RELATIVE_PATH way /${destination} /${libraries})
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${way}" ${CMAKE_BUILD_RPATH})
  set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags) # Unlike a RUNPATH, an RPATH serves their libraries too.
  if(NOT component STREQUAL program)
    set(on_request EXCLUDE_FROM_ALL)
  endif()
  add_dependencies(${component} ${target})
  install(TARGETS ${target} DESTINATION ${destination} COMPONENT ${component} ${on_request})
  set_property(GLOBAL APPEND PROPERTY ATTNFUZZ_INSTALLED_FILES $<TARGET_FILE:${target}>)
endfunction()

add_custom_target(checks)
attnfuzz_install(attnfuzz bin program)

# What is built into lib/attnfuzz or emulated/ is installed at the same place, so a new module needs no rule.
attnfuzz_targets_under(${PROJECT_SOURCE_DIR} targets)
foreach(target ${targets})
  get_target_property(type ${target} TYPE)
  if(type STREQUAL EXECUTABLE)
    get_target_property(folder ${target} RUNTIME_OUTPUT_DIRECTORY)
  elseif(type MATCHES "^(MODULE|SHARED)_LIBRARY$")
    get_target_property(folder ${target} LIBRARY_OUTPUT_DIRECTORY)
  else()
    continue()
  endif()
  if(folder)
    file(RELATIVE_PATH folder ${PROJECT_BINARY_DIR} ${folder})
  endif()
  if(folder MATCHES "^${resources}(/|$)")
    attnfuzz_install(${target} ${folder} program)
  elseif(folder MATCHES "^emulated(/|$)")
    attnfuzz_install(${target} ${folder} checks)
  elseif(target MATCHES "^cuda_.*_(test|benchmark)$")
    attnfuzz_install(${target} bin checks)
  endif()
endforeach()

install(DIRECTORY python corpus DESTINATION ${resources} COMPONENT program PATTERN __pycache__ EXCLUDE)

# The build folder has the package too, so it serves as a prefix.
include(CMakePackageConfigHelpers)
set(package ${PROJECT_BINARY_DIR}/lib/cmake/attnfuzz)
configure_file(cmake/attnfuzzConfig.cmake ${package}/attnfuzzConfig.cmake COPYONLY)
write_basic_package_version_file(${package}/attnfuzzConfigVersion.cmake COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
install(DIRECTORY ${package} DESTINATION lib/cmake COMPONENT program)
install(FILES kernels/include/attnfuzz_plugin.h DESTINATION include COMPONENT program)

get_property(installed GLOBAL PROPERTY ATTNFUZZ_INSTALLED_FILES)
install(CODE "
  set(CMAKE_OBJDUMP [[${CMAKE_OBJDUMP}]])
  include([[${CMAKE_CURRENT_LIST_DIR}/InstallLibraries.cmake]])
  attnfuzz_install_libraries([[${libraries}]] [[${installed}]])"
  COMPONENT libraries EXCLUDE_FROM_ALL)
