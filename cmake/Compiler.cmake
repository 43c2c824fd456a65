# Runs before project(). clang 19 is what the tests use, and a machine without a compiler is told what to install.
if(NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX} AND NOT CMAKE_TOOLCHAIN_FILE)
  find_program(preferred_cxx clang++-19 NO_CACHE)
  find_program(preferred_c clang-19 NO_CACHE)
  find_program(any_cxx NAMES c++ g++ clang++ NO_CACHE)
  if(preferred_cxx AND preferred_c)
    set(CMAKE_CXX_COMPILER ${preferred_cxx})
    if(NOT CMAKE_C_COMPILER AND NOT DEFINED ENV{CC})
      set(CMAKE_C_COMPILER ${preferred_c})
    endif()
  elseif(NOT any_cxx)
    message(FATAL_ERROR "Building attnfuzz needs a C++20 compiler. Install a wheel instead, or one of:\n"
                        "  apt install clang-19 libclang-rt-19-dev g++\n"
                        "  conda install -c conda-forge clang=19 clangxx=19 compiler-rt=19\n")
  endif()
endif()
