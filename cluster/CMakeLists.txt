attnfuzz_library(cluster SOURCES array.cc collect.cc shipper.cc submit.cc task.cc USES campaign)
