#!/usr/bin/env bash
# Builds outside projects on cqpoll in each way that users do, and runs them.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

need_packages "${build_packages[@]}" "${test_packages[@]}" clang git
build release
CQPOLL_BIN=$PWD/build/release/bin exec python3 -B -m unittest discover -v -s tests/tools -p test_package.py "$@"
