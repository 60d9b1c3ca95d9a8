#!/usr/bin/env bash
# Builds and tests with conda-forge's packages:  tools/test-conda.sh [PART...] [CTEST OPTIONS]
#
# With no PART, it runs the first four:
#   gcc       the newest gcc and libraries, in build/conda
#   clang     the newest clang and the same libraries, in build/conda-clang
#   oldest    what Ubuntu 22.04 and RHEL 9 have, as far as conda-forge offers it, in build/conda-oldest
#   programs  conda-forge's RDMA programs, on the mock of build/release
#   quick     as gcc, but only the libraries, the command, and one run of the main suites
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

if ! command -v micromamba >/dev/null; then
  echo "This needs micromamba, a single program, on the PATH. To get it, follow" >&2
  echo "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2
  echo "or, if you have conda, run: conda install -c conda-forge micromamba" >&2
  exit 1
fi

parts=()
while [[ $# -gt 0 && $1 != -* ]]; do
  if [[ ! $1 =~ ^(gcc|clang|oldest|programs|quick)$ ]]; then
    echo "There is no part '$1'. The parts are gcc, clang, oldest, programs and quick." >&2
    exit 2
  fi
  parts+=("$1")
  shift
done
((${#parts[@]} > 0)) || parts=(gcc clang oldest programs)

# within ENVIRONMENT COMMAND...  The environment is made from tools/conda/ENVIRONMENT.yml, and again if that changes.
within() {
  local file=tools/conda/$1.yml prefix=$PWD/build/environments/$1
  shift
  if ! cmp -s "$file" "$prefix/environment.yml"; then
    rm -rf "$prefix"
    local options=(--yes --override-channels --channel conda-forge --prefix "$prefix")
    echo "Making the environment $prefix" >&2
    micromamba create "${options[@]}" --file "$file" >/dev/null
    # RapidCheck's package would dictate the version of GoogleTest, which the part of it that we use does not need.
    micromamba install "${options[@]}" --no-deps rapidcheck >/dev/null
    cp "$file" "$prefix/environment.yml"
  fi
  micromamba run --prefix "$prefix" "$@"
}

# build_within ENVIRONMENT PRESET [TARGET...]
build_within() {
  within "$1" cmake --preset "$2" --log-level=WARNING >/dev/null
  within "$1" cmake --build --preset "$2" ${3:+--target "${@:3}"}
}

# The tests run outside the environment, so that the programs which they start by name are the system's.
need_packages cmake gcc libibverbs-dev librdmacm-dev "${programs_of_tests[@]}"
for part in "${parts[@]}"; do
  case $part in
    gcc)
      build_within newest conda
      ctest --preset conda "$@"
      ;;
    quick)
      suites=(runtime transport asio protobuf thrift)
      build_within newest conda cqpoll "${suites[@]/%/_test}"
      ctest --preset conda -R "^($(IFS='|' && echo "${suites[*]}")|loading|sysfs)$" "$@"
      ;;
    clang)
      build_within newest conda-clang
      ctest --preset conda-clang "$@"
      ;;
    oldest)
      build_within oldest conda-oldest
      need_packages "${build_packages[@]}"
      build release cqpoll # Boost 1.74 is too old for the launcher
      build/release/bin/cqpoll mock --strict --require-device -- ctest --preset conda-oldest "$@"
      ;;
    programs)
      need_packages "${build_packages[@]}"
      build release cqpoll
      within newest true
      CQPOLL_BIN=$PWD/build/release/bin CQPOLL_CONDA=$PWD/build/environments/newest \
        env -C tests/tools python3 -B -m unittest test_conda_programs
      ;;
  esac
done
