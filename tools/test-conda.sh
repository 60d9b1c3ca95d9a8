#!/usr/bin/env bash
# Builds and tests with conda-forge's packages:  tools/test-conda.sh [PART...] [CTEST OPTIONS]
#
# With no PART, it runs all of these:
#   gcc       the newest gcc and libraries, in build/conda
#   clang     the newest clang and the same libraries, in build/conda-clang
#   oldest    what Ubuntu 22.04 and RHEL 9 have, as far as conda-forge offers it, in build/conda-oldest
#   programs  conda-forge's RDMA programs, on the mock of build/release
#   grpc      the newest gcc, but only the tests of gRPC, under ASan and UBSan, in build/conda-asan
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh
source tools/conda.sh

need_micromamba
parts=()
while [[ $# -gt 0 && $1 != -* ]]; do
  if [[ ! $1 =~ ^(gcc|clang|oldest|programs|grpc)$ ]]; then
    echo "There is no part '$1'. The parts are gcc, clang, oldest, programs and grpc." >&2
    exit 2
  fi
  parts+=("$1")
  shift
done
((${#parts[@]} > 0)) || parts=(gcc clang oldest programs grpc)

# Builds and runs an outside project on the installed package. Debian's package has no cqpoll::grpc to try.
test_installed_grpc() {
  local folder=$PWD/build/conda/outside
  rm -rf "$folder"
  within newest cmake --install build/conda --prefix "$folder/prefix" >/dev/null
  # conda-forge's Abseil lacks a function that gRPC's headers call unless NDEBUG is defined.
  within newest cmake -G Ninja -S examples/outside_grpc -B "$folder" --log-level=WARNING -DCMAKE_CXX_COMPILER=g++ \
    -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$folder/prefix;$PWD/build/environments/newest" >/dev/null
  within newest cmake --build "$folder"
  ctest --test-dir "$folder" --output-on-failure --no-tests=error
}

# The tests run outside the environment, so that the programs which they start by name are the system's.
need_packages cmake gcc libibverbs-dev librdmacm-dev "${programs_of_tests[@]}"
for part in "${parts[@]}"; do
  case $part in
    gcc)
      build_within newest conda
      ctest --preset conda "$@"
      test_installed_grpc
      ;;
    grpc)
      build_within newest conda-asan cqpoll grpc_test grpc_peer example_grpc_echo
      ctest --preset conda-asan -R '^grpc' "$@"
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
