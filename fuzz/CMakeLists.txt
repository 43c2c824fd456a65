attnfuzz_library(fuzz
  SOURCES campaign.cc channel.cc draws.cc error_map.cc feedback.cc fits.cc generator.cc job.cc known.cc minimizer.cc
          needs.cc reading.cc refusals.cc report.cc reproducer.cc search.cc subject.cc triage.cc
  USES harness db ${LIBFUZZER_ARCHIVE} Threads::Threads)
