set(ATTNFUZZ_GGML "" CACHE PATH "Where ggml is installed. Builds the kernel ggml.flash")
if(NOT ATTNFUZZ_GGML)
  return()
endif()

# ggml's own CMake package would also demand every other back end that it was built with, such as Vulkan and BLAS.
set(inside PATHS ${ATTNFUZZ_GGML} PATH_SUFFIXES include lib lib64 NO_DEFAULT_PATH NO_CACHE)
find_path(ggml_headers ggml-cpu.h ${inside})
find_library(ggml_base ggml-base ${inside})
find_library(ggml_cpu ggml-cpu ${inside})
if(NOT ggml_headers OR NOT ggml_base OR NOT ggml_cpu)
  message(FATAL_ERROR "ATTNFUZZ_GGML is ${ATTNFUZZ_GGML}, which lacks ggml-cpu.h, libggml-base or libggml-cpu. "
                      "`scripts/environment ggml` installs them and prints the prefix.")
endif()

attnfuzz_plugin(ggml SOURCES plugin.cc USES ${ggml_cpu} ${ggml_base})
target_include_directories(ggml_plugin SYSTEM PRIVATE ${ggml_headers})
set_target_properties(ggml_plugin PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
