#!/usr/bin/env bash
# Runs six processes under chaos and checks every message:  tools/soak.sh [MINUTES [SEED]]
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

need_packages "${build_packages[@]}" "${test_packages[@]}"
build release cqpoll soak
seed=${2:-$RANDOM}
echo "Soaking for ${1:-30} min with seed $seed" >&2
# The peers' warnings are about the trouble that the soak itself makes.
GLOG_minloglevel=${GLOG_minloglevel:-2} exec build/release/bin/cqpoll mock -- build/release/bin/soak "${1:-30}" "$seed"
