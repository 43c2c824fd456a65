# CUDA is optional. nvcc is called directly and not as a language of the project, because CMake stops at a toolkit that
# does not work, and because each .cu file is also compiled as C++ for the emulator.
option(ATTNFUZZ_CUDA "Build the CUDA oracle and kernels, if a working toolkit is found" ON)

set(ATTNFUZZ_EMULATED ${PROJECT_BINARY_DIR}/emulated)
set(ATTNFUZZ_NVCC_FLAGS -std=c++20 -O3 -DNDEBUG --expt-relaxed-constexpr -Xcompiler=-fPIC,-fvisibility=hidden,-Wall
    -Xfatbin=-compress-all -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90
    -gencode=arch=compute_90,code=compute_90)

# Sets `problem` to why this machine cannot build a CUDA module, or to nothing.
function(attnfuzz_try_cuda problem)
  set(${problem} "" PARENT_SCOPE)
  set(tools ${CUDAToolkit_NVCC_EXECUTABLE} ${CUDAToolkit_VERSION} ${ATTNFUZZ_CUDA_HOST_COMPILER})
  if(ATTNFUZZ_CUDA_TRIED STREQUAL "${tools}")
    return()
  endif()
  set(folder ${PROJECT_BINARY_DIR}/CMakeFiles/cuda_trial)
  file(WRITE ${folder}/trial.cu "#include <bit>\n__global__ void Kernel() {}\nvoid Launch() { Kernel<<<1, 1>>>(); }\n")
  file(WRITE ${folder}/main.cc "void Launch();\nint main() { Launch(); }\n")
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${ATTNFUZZ_CUDA_HOST_COMPILER} ${ATTNFUZZ_NVCC_FLAGS}
                          -c trial.cu -o trial.o
                  WORKING_DIRECTORY ${folder} RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(NOT failed)
    try_compile(linked SOURCES ${folder}/main.cc LINK_LIBRARIES ${folder}/trial.o CUDA::cudart_static
                OUTPUT_VARIABLE log NO_CACHE)
  endif()
  if(NOT failed AND linked)
    set(ATTNFUZZ_CUDA_TRIED "${tools}" CACHE INTERNAL "The CUDA tools that are known to work")
  else()
    file(WRITE ${folder}/log.txt "${log}")
    set(${problem} "nvcc does not work with ${ATTNFUZZ_CUDA_HOST_COMPILER} (see ${folder}/log.txt)" PARENT_SCOPE)
  endif()
endfunction()

if(NOT ATTNFUZZ_CUDA OR ATTNFUZZ_SANITIZE)
  set(cuda_problem "ATTNFUZZ_CUDA is off, or ATTNFUZZ_SANITIZE is on")
else()
  find_package(CUDAToolkit QUIET)
  find_program(ATTNFUZZ_CUDA_HOST_COMPILER NAMES g++ DOC "The host compiler of nvcc")
  if(NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cudart_static)
    set(cuda_problem "no toolkit was found")
  elseif(NOT ATTNFUZZ_CUDA_HOST_COMPILER)
    set(cuda_problem "nvcc needs g++")
  else()
    attnfuzz_try_cuda(cuda_problem)
  endif()
endif()
if(cuda_problem)
  set(ATTNFUZZ_HAS_CUDA OFF)
  message(STATUS "Building without CUDA: ${cuda_problem}")
else()
  set(ATTNFUZZ_HAS_CUDA ON)
  message(STATUS "Building with CUDA ${CUDAToolkit_VERSION}")
endif()

if(ATTNFUZZ_TESTS)
  add_subdirectory(tests/cuda_emulator)
endif()

# Adds the rule that compiles `source` for `target` with nvcc, and sets `object` to its output.
function(attnfuzz_nvcc target source object)
  cmake_path(ABSOLUTE_PATH source NORMALIZE)
  cmake_path(GET source FILENAME name)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${target}.${name}.o)
  add_custom_command(OUTPUT ${output} DEPENDS ${source} DEPFILE ${output}.d VERBATIM
                     COMMENT "Compiling ${name} with nvcc"
                     COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${CUDAToolkit_NVCC_EXECUTABLE}
                             -ccbin ${ATTNFUZZ_CUDA_HOST_COMPILER} ${ATTNFUZZ_NVCC_FLAGS} -I${PROJECT_SOURCE_DIR}
                             -I${PROJECT_SOURCE_DIR}/kernels/include -MD -MF ${output}.d -c ${source} -o ${output})
  set(${object} ${output} PARENT_SCOPE)
endfunction()

function(attnfuzz_module_at path target)
  cmake_path(GET path PARENT_PATH folder)
  cmake_path(GET path STEM name)
  add_library(${target} MODULE ${ARGN})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/include)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${folder}
                                             CXX_VISIBILITY_PRESET hidden LINKER_LANGUAGE CXX)
endfunction()

# A library of .cu and .cc files that is loaded on use, in up to two builds:
#   `target`           lib/attnfuzz/OUTPUT, for GPUs. Part of `program` where CUDA is present.
#   `target`_emulated  emulated/OUTPUT, which runs on the CPU. For the tests alone.
function(attnfuzz_cuda_module target)
  cmake_parse_arguments(ARG "" "OUTPUT" "SOURCES;USES" ${ARGN})
  set(device_sources ${ARG_SOURCES})
  list(FILTER device_sources INCLUDE REGEX "\\.cu$")
  if(ATTNFUZZ_HAS_CUDA)
    set(inputs ${ARG_SOURCES})
    list(FILTER inputs EXCLUDE REGEX "\\.cu$")
    foreach(source ${device_sources})
      attnfuzz_nvcc(${target} ${source} object)
      list(APPEND inputs ${object})
    endforeach()
    attnfuzz_module_at(${ATTNFUZZ_RESOURCES}/${ARG_OUTPUT} ${target} ${inputs})
    target_link_libraries(${target} PRIVATE ${ARG_USES} CUDA::cudart_static)
    add_dependencies(program ${target})
  endif()
  if(ATTNFUZZ_TESTS)
    set_source_files_properties(${device_sources} PROPERTIES LANGUAGE CXX)
    attnfuzz_module_at(${ATTNFUZZ_EMULATED}/${ARG_OUTPUT} ${target}_emulated ${ARG_SOURCES})
    target_link_libraries(${target}_emulated PRIVATE ${ARG_USES} cuda_emulator)
  endif()
endfunction()
