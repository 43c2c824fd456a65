attnfuzz_library(base SOURCES json_text.cc limits.cc machine.cc words.cc USES fmt::fmt nlohmann_json::nlohmann_json)
