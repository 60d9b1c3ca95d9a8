#!/usr/bin/env bash
# Builds and runs the tests:  tools/test.sh [release|asan|tsan] [CTEST OPTIONS]
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

preset=release
if [[ $# -gt 0 && $1 != -* ]]; then
  preset=$1
  shift
fi
need_packages "${build_packages[@]}" "${test_packages[@]}"
build "$preset"
ctest --preset "$preset" "$@"
