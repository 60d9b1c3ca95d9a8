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
  $bin/cqpoll mock --vendor="$vendor" "${@:3}" -- "$bin/$1" --gtest_brief=1 --gtest_filter="$2-$left_out"
}

for vendor; do
  export CQPOLL_TEST_PATH=verbs
  left_out='Protocol.*' # its peer is a verbs program of the test's own
  if [[ $vendor == udma ]]; then
    CQPOLL_TEST_PATH=urma
    left_out+=':*.FreshRuntime*:*.WithForkSafety*:*.LivingChild*' # URMA cannot be used after a fork
    left_out+=':*.AfterAFlap*'                                    # udma never reports a port as down
  fi
  suite transport_test '*' --strict --chaos=12
  suite transport_faults_test 'DeviceFaults*:*/DeviceFaults*:Property.*'
  suite promises_test '*'
  suite lifetime_test '*'
done
