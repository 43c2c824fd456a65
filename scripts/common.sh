# Installing what is missing and building. The other scripts source this file.
# shellcheck shell=bash

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
ENVS=${ATTNFUZZ_ENVS:-${XDG_CACHE_HOME:-$HOME/.cache}/attnfuzz/envs}
CONDA=$(command -v micromamba || command -v mamba || command -v conda || true)

say() { printf '%s\n' "$*" >&2; }

fail() {
  say "$*"
  exit 2
}

has_package() { [ "$(dpkg-query -W -f='${db:Status-Status}' "$1" 2>/dev/null)" = installed ]; }

# Runs a command as root, if that takes no password or someone is there to type one.
as_root() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
  elif command -v sudo >/dev/null && { sudo -n true 2>/dev/null || { [ -t 0 ] && [ -z "$CONDA" ]; }; }; then
    sudo "$@"
  else
    return 1
  fi
}

# Installs those of the Debian packages that are missing. Fails without root.
apt_install() {
  local missing=() package
  for package in "$@"; do has_package "$package" || missing+=("$package"); done
  [ ${#missing[@]} = 0 ] && return
  as_root true || return
  say "Installing ${missing[*]}"
  as_root apt-get update -qq >&2
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# Sets LLVM, the suffix of clang and its tools, and TOOLCHAIN, the arguments that CMake needs to use them.
use_apt_toolchain() {
  command -v dpkg-query >/dev/null || return
  has_package clang-19 || apt-cache show clang-19 >/dev/null 2>&1 || as_root apt-get update -qq >&2 || return
  LLVM=-19
  apt-cache show clang-19 >/dev/null 2>&1 || has_package clang-19 || LLVM=
  apt_install "clang$LLVM" "lld$LLVM" "libclang-rt$LLVM-dev" g++ cmake ninja-build make pkg-config git ccache sqlite3 \
    python3 python3-venv libbenchmark-dev libboost-dev libcli11-dev libfmt-dev libgmock-dev libgtest-dev libhwy-dev \
    libminizip-dev libpugixml-dev libsqlite3-dev libtomlplusplus-dev libxxhash-dev nlohmann-json3-dev zlib1g-dev || return
  # Without these, ccache passes over every source that uses a precompiled header.
  export CCACHE_DEPEND=1 CCACHE_SLOPPINESS=pch_defines,time_macros
  TOOLCHAIN=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld)
}

# Runs conda, and shows what it said only if it fails. With -q, micromamba would hide its errors too.
run_conda() {
  local output
  output=$("$CONDA" "$@" 2>&1) || fail "$output"$'\n'"$CONDA could not create the environment."
}

use_conda_toolchain() {
  [ -n "$CONDA" ] || return
  local prefix=$ENVS/toolchain
  if ! cmp -s "$ROOT/environment.yml" "$prefix/environment.yml"; then
    say "Creating the toolchain in $prefix"
    rm -rf "$prefix"
    run_conda env create -y -p "$prefix" -f "$ROOT/environment.yml"
    cp "$ROOT/environment.yml" "$prefix/"
  fi
  export PATH=$prefix/bin:$PATH PKG_CONFIG_PATH=$prefix/lib/pkgconfig:$prefix/share/pkgconfig
  LLVM=
  TOOLCHAIN=("-DCMAKE_PREFIX_PATH=$prefix" "-DCMAKE_BUILD_RPATH=$prefix/lib")
}

# ATTNFUZZ_TOOLCHAIN may be apt or conda. By default the first that works is used.
install_toolchain() {
  if [ "${ATTNFUZZ_TOOLCHAIN:-apt}" = apt ] && use_apt_toolchain; then
    TOOLCHAIN_KIND=apt
  elif [ "${ATTNFUZZ_TOOLCHAIN:-conda}" = conda ] && use_conda_toolchain; then
    TOOLCHAIN_KIND=conda
  else
    fail "Cannot install the toolchain. That takes apt and root on Debian or Ubuntu, or else micromamba, mamba or conda in PATH."
  fi
  export TOOLCHAIN_KIND
}

# configure FOLDER [CMAKE ARGUMENT]...
configure() {
  local folder=$ROOT/$1 arguments=("${@:2}")
  mkdir -p "$folder"
  # A folder that someone configured by hand keeps its generator and compiler.
  [ -f "$folder/CMakeCache.txt" ] ||
    arguments+=(-G Ninja "-DCMAKE_C_COMPILER=clang$LLVM" "-DCMAKE_CXX_COMPILER=clang++$LLVM" "${TOOLCHAIN[@]}")
  cmake -S "$ROOT" -B "$folder" "${arguments[@]}" >"$folder/configure.log" 2>&1 || {
    cat "$folder/configure.log" >&2
    rm -f "$folder/CMakeCache.txt"
    exit 2
  }
}

# build FOLDER [CMAKE ARGUMENT]... [-- TARGET...]
build() {
  local folder=$1 arguments=()
  shift
  while [ $# -gt 0 ] && [ "$1" != -- ]; do
    arguments+=("$1")
    shift
  done
  [ $# = 0 ] || shift
  configure "$folder" "${arguments[@]}"
  cmake --build "$ROOT/$folder" --parallel "$(nproc)" ${1:+--target "$@"} >&2
}

has_cuda() { grep -q '^-- Building with CUDA' "$ROOT/$1/configure.log"; }

# require_cuda FOLDER configures the folder with CUDA, or fails. A machine with no working toolkit gets one.
require_cuda() {
  local prefix nvcc
  configure "$1" -DATTNFUZZ_CUDA=ON
  has_cuda "$1" && return
  prefix=$("$ROOT/scripts/environment" cuda)
  for nvcc in "$prefix"/bin/nvcc "$prefix"/lib/python3*/site-packages/nvidia/cu13/bin/nvcc; do
    [ -x "$nvcc" ] || continue
    prefix=${nvcc%/bin/nvcc}
    # CMake looks for this name, which the package on PyPI lacks.
    [ -e "$prefix/lib/libcudart.so" ] || ln -s libcudart.so.13 "$prefix/lib/libcudart.so"
    configure "$1" -U 'CUDA*' "-DCUDAToolkit_ROOT=$prefix"
    has_cuda "$1" && return
  done
  fail "CUDA is required, but $(sed -n 's/^-- Building without CUDA: //p' "$ROOT/$1/configure.log")."
}
