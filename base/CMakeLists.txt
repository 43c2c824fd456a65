attnfuzz_library(base)
target_include_directories(base SYSTEM PUBLIC ${BOOST_INCLUDE_DIR})
