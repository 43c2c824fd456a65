attnfuzz_library(cluster COLD SOURCES array.cc collect.cc shipper.cc submit.cc task.cc USES campaign)
