#!/usr/bin/env bash
# Runs each libFuzzer target for that many seconds:  tools/fuzz.sh [SECONDS]
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

need_packages "${build_packages[@]}" "${test_packages[@]}" clang libclang-rt-dev
targets=(brpc_fuzz frames_fuzz hello_fuzz ring_fuzz rpc_fuzz)
build fuzz "${targets[@]}"
cd build/fuzz
for target in "${targets[@]}"; do
  mkdir -p "corpus/$target"
  echo "bin/$target -max_total_time=${1:-600} -verbosity=0 -print_final_stats=1 corpus/$target"
done | xargs -P 2 -L 1 env
