# A stand-in for the NVIDIA driver, and a plugin that misbehaves on it or on a real GPU. Neither needs the toolkit.
add_library(mock_cuda MODULE mock.cc)
set_target_properties(mock_cuda PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)

add_library(unruly_cuda MODULE unruly_cuda.cc)
set_target_properties(unruly_cuda PROPERTIES PREFIX "")
target_link_libraries(unruly_cuda PRIVATE ${CMAKE_DL_LIBS})

foreach(target mock_cuda unruly_cuda)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/include)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated)
endforeach()
