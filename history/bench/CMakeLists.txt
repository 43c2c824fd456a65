target_sources(history PRIVATE bench.cc calibration.cc cost.cc repetitions.cc)
target_link_libraries(history PRIVATE benchmark::benchmark)
