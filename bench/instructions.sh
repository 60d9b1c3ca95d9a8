#!/usr/bin/env bash
# Counts the instructions that it takes to send and receive one 64-byte message, with callgrind.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

need_packages "${build_packages[@]}" valgrind
build release cqpoll echo_one_thread
round_trips=10000
profile=build/release/callgrind.out
build/release/bin/cqpoll mock -- valgrind -q --tool=callgrind --fair-sched=yes --callgrind-out-file=$profile \
  --toggle-collect='*measured_echoes*' build/release/bin/echo_one_thread $round_trips
callgrind_annotate --auto=no --threshold=100 $profile | tr -d , | awk -v messages=$((2 * round_trips)) '
  /PROGRAM TOTALS/ { total = $1 }
  /cqpoll::mock::/ { mock += $1 }
  END { printf "instructions for each message on mock0: %.0f, of which %.0f in the mock\n", total / messages, mock / messages }'
