#!/usr/bin/env bash
# Runs an echo between two processes on the mock device. Arguments go to `cqpoll perf`.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

need_packages "${build_packages[@]}"
build release cqpoll
exec build/release/bin/cqpoll mock -- build/release/bin/cqpoll perf --urma_use_polling "$@"
