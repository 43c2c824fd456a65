# Links CUDA sources, compiled as C++, so that they run on the CPU.
add_library(cuda_emulator STATIC block.cc fiber.cc runtime.cc tensor_cores.cc)
target_include_directories(cuda_emulator PUBLIC include ${PROJECT_SOURCE_DIR})
# Device code reads memory through other types, and holds nvcc's pragmas.
target_compile_options(cuda_emulator PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas
                                            $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)

attnfuzz_test(cuda_emulator_test SOURCES emulator_test.cc USES cuda_emulator)
