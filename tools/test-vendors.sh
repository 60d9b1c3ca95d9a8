#!/usr/bin/env bash
# Runs the transport's suites on the mock under each vendor's profile:  test-vendors.sh [VENDOR...]
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

need_packages "${build_packages[@]}" "${test_packages[@]}"
build release
bin=build/release/bin
(($# > 0)) || set -- mlx5 bnxt_re irdma hns erdma udma

# suite PROGRAM FILTER [LAUNCHER OPTION...]
suite() {
  echo "$vendor: $1"
  $bin/cqpoll mock --vendor="$vendor" "${@:3}" -- "$bin/$1" --gtest_brief=1 --gtest_filter="$2"
}

for vendor; do
  # Protocol's peer is a verbs program of the test's own, and URMA cannot be used after a fork.
  export CQPOLL_TEST_PATH=verbs
  fresh_children=
  if [[ $vendor == udma ]]; then
    CQPOLL_TEST_PATH=urma
    fresh_children='*.FreshRuntime*:*.WithForkSafety*:*.LivingChild*'
  fi
  suite transport_test '-Protocol.*' --strict --chaos=12
  suite transport_faults_test 'DeviceFaults*:*/DeviceFaults*:Property.*'
  suite promises_test '*'
  suite lifetime_test "-$fresh_children"
done
