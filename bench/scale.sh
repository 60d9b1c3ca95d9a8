#!/usr/bin/env bash
# Installs and builds what bench/scale.py needs, and runs it.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

need_packages "${build_packages[@]}" python3
build release cqpoll idle_connections
exec python3 -B bench/scale.py
