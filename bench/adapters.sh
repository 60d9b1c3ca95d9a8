#!/usr/bin/env bash
# Installs and builds what bench/adapters.py needs, and runs it.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

need_packages "${build_packages[@]}" "${adapter_packages[@]}" "${grpc_packages[@]}" python3
build release cqpoll asio_echo protobuf_echo thrift_echo grpc_echo
exec python3 -B bench/adapters.py "$@"
