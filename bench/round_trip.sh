#!/usr/bin/env bash
# Installs and builds what bench/round_trip.py needs, and runs it.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

need_packages "${build_packages[@]}" python3 sockperf
build release cqpoll raw_verbs_echo
exec python3 bench/round_trip.py "$@"
