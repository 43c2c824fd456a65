attnfuzz_cuda_module(cuda_plugin OUTPUT kernels/cuda.so SOURCES launch.cu plugin.cu)
attnfuzz_cuda_module(cuda_zoo_plugin OUTPUT kernels/cuda_zoo.so SOURCES launch.cu zoo.cu)

attnfuzz_test(cuda_test SOURCES cuda_test.cc USES direct_run)
if(ATTNFUZZ_TESTS)
  add_dependencies(cuda_test cuda_plugin_emulated cuda_zoo_plugin_emulated)
  target_compile_definitions(cuda_test PRIVATE EMULATED_KERNELS="${ATTNFUZZ_EMULATED}/kernels")
endif()
