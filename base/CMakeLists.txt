attnfuzz_library(base SOURCES json_text.cc limits.cc machine.cc words.cc)
target_include_directories(base SYSTEM PUBLIC ${BOOST_INCLUDE_DIR})
