attnfuzz_library(oracles USES cases PkgConfig::hwy Threads::Threads ${CMAKE_DL_LIBS}
                 OPTIONS -fno-math-errno -fno-trapping-math)
set_source_files_properties(block.cc gradients/fast.cc
                            PROPERTIES COMPILE_OPTIONS -ffp-contract=fast SKIP_PRECOMPILE_HEADERS ON)
# The SIMD code keeps vectors in arrays and structs, which vectors of a size unknown at compile time do not allow.
target_compile_definitions(oracles PRIVATE "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")

attnfuzz_test(oracles_test SOURCES agreement_test.cc gradients/gradients_test.cc oracle_test.cc verdict_test.cc
              USES oracles)
attnfuzz_benchmark(oracle_benchmark SOURCES oracle_benchmark.cc USES oracles)

attnfuzz_cuda_module(cuda_oracle OUTPUT cuda_oracle.so SOURCES cuda/module.cu)
attnfuzz_test(cuda_oracle_test SOURCES cuda/oracle_test.cc USES oracles)
attnfuzz_benchmark(cuda_oracle_benchmark SOURCES cuda/oracle_benchmark.cc USES oracles)
