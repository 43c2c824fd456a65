# The toolchain for users without root. scripts/run and scripts/test create it themselves if they find conda or mamba.
name: attnfuzz
channels:
  - conda-forge
dependencies:
  - clang=19
  - clangxx=19
  - clang-tools=19
  - compiler-rt=19
  - llvm-tools=19
  - binutils
  - gxx
  - cmake
  - ninja
  - make
  - python=3.12
  - pkg-config
  - git
  - benchmark
  - cli11
  - fmt
  - gmock
  - gtest
  - libboost-headers
  - libhwy
  - minizip
  - nlohmann_json
  - pugixml
  - sqlite
  - tomlplusplus
  - xxhash
  - zlib
