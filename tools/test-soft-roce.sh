#!/usr/bin/env bash
# Runs the release build, unchanged, on the kernel's Soft-RoCE device in a virtual machine.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

if [[ -z ${RXE_ADDR:-} ]]; then
  need_packages "${build_packages[@]}" "${test_packages[@]}"
  build release
  RXE_TIMEOUT=1200 exec tools/rxe-run tools/test-soft-roce.sh
fi

bin=build/release/bin
$bin/cqpoll doctor --urma_backend=verbs
for mode in --urma_use_polling --urma_spin_us=0 --urma_spin_us=200; do
  for workload in --size=64 --size=1M "--size=4K --pattern=stream" "--size=4K --pattern="{write,read}; do
    # shellcheck disable=SC2086
    $bin/cqpoll perf --verify --json --seconds=1 --urma_backend=verbs --urma_device=rxe0 $mode $workload
  done
done
$bin/example_own_cq
$bin/example_key_value --urma_backend=verbs --urma_device=rxe0 | grep -v "^#\|^cqpoll_"
differences=$(grep -oP '^\| .\K\w+\.\w+' docs/soft-roce.md | paste -sd:)
$bin/conformance_test --gtest_brief=1 --gtest_filter="-$differences"
$bin/runtime_test --gtest_brief=1 --gtest_filter='*OwnQueue*'
# The emulated CPUs are too slow for several spinning pollers and the kernel's own work, so one waiting mode must do.
$bin/transport_test --gtest_brief=1 --gtest_filter='*/Event:Protocol.*:Joining.*:Messages.*'
CQPOLL_TEST_PATH=own $bin/transport_test --gtest_brief=1 --gtest_filter='*Traffic*/Event'

# A second device is a second rail. The first, which also has the messages, loses its address while batches are under way.
ip link add rdma1 type dummy
ip addr add 198.51.100.1/24 dev rdma1
ip link set rdma1 up
rdma link add rxe1 type rxe netdev rdma1
report=$(mktemp)
$bin/cqpoll perf --verify --json --seconds=6 --urma_backend=verbs --urma_device=rxe0,rxe1 --pattern=write --size=4K \
  >"$report" &
perf=$!
until (($(cat /sys/class/infiniband/rxe1/ports/1/hw_counters/sent_pkts) > 1000)); do
  kill -0 $perf
  sleep 0.1
done
ip addr flush dev rdma0
wait $perf
grep -E '"rails":2,"rail_failures":[1-9]' "$report"
