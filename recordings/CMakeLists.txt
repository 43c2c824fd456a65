attnfuzz_library(recordings
  SOURCES arrays.cc batched.cc cann.cc contents.cc disk.cc name_table.cc names.cc npy.cc npz.cc reader.cc recording.cc
          safetensors.cc shelf.cc to_arrays.cc unpack.cc
  USES cases ${MINIZIP_LIBRARY})
target_include_directories(recordings SYSTEM PRIVATE ${MINIZIP_INCLUDE_DIR})
attnfuzz_test(recordings_test SOURCES recording_test.cc ../cases/testing.cc USES recordings)
