attnfuzz_library(triage
  SOURCES causes.cc fits.cc known.cc minimizer.cc needs.cc reading.cc refusals.cc regions.cc rerunner.cc retry.cc
          triage.cc
  USES search db)
attnfuzz_test(triage_test SOURCES minimizer_test.cc refusals_test.cc USES triage)
