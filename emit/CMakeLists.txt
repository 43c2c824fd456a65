attnfuzz_library(emit COLD USES harness db ZLIB::ZLIB)
attnfuzz_embed(emit python.in python.inc)
attnfuzz_embed(emit cpp.in cpp.inc)
attnfuzz_embed(emit ../kernels/include/attnfuzz_plugin.h attnfuzz_plugin.inc)
