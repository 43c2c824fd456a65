target_sources(history PRIVATE ancestry.cc baseline.cc compare.cc select.cc shifts.cc slices.cc snapshot.cc student.cc
                               suites.cc text.cc track.cc)
target_include_directories(history SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
