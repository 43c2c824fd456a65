attnfuzz_library(recordings USES cases ${MINIZIP_LIBRARY})
target_include_directories(recordings SYSTEM PRIVATE ${MINIZIP_INCLUDE_DIR})
attnfuzz_test(recordings_test SOURCES recording_test.cc ../cases/testing.cc USES recordings)
