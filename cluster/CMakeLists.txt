attnfuzz_library(cluster COLD USES campaign)
