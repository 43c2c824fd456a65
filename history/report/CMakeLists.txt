target_sources(history PRIVATE data.cc latest.cc page.cc timeline.cc)
foreach(file page.css charts.js page.js)
  attnfuzz_embed(history ${file} ${file}.inc)
endforeach()
