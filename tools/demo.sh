#!/usr/bin/env bash
# Runs an echo between two processes on the mock device, and again on shared memory. Arguments go to `cqpoll perf`.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

need_packages "${build_packages[@]}"
build release cqpoll
perf=(build/release/bin/cqpoll perf --urma_use_polling "$@")
# One run is enough for whoever names a back end, runs one side, or reads the output with a program.
[[ ! " $*" =~ \ --?(urma_backend|listen|connect|json|help) ]] || exec build/release/bin/cqpoll mock -- "${perf[@]}"
build/release/bin/cqpoll mock -- "${perf[@]}"
echo
exec "${perf[@]}" --urma_backend=shm
