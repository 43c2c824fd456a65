attnfuzz_library(campaign SOURCES channel.cc inheritance.cc job.cc libfuzzer_driver.cc report.cc subject.cc supervisor.cc
                 USES triage ${LIBFUZZER_ARCHIVE} Threads::Threads)
