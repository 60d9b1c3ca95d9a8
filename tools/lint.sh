#!/usr/bin/env bash
# Runs every linter, on every file or on the C++ files named.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

need_packages "${build_packages[@]}" "${test_packages[@]}" "${bench_packages[@]}" \
  git clang-format clang-tidy shellcheck flake8 mypy
files() { git ls-files --cached --others --exclude-standard -- "$@"; }

python3 -B tools/check_layers.py
files '*.h' '*.cc' | xargs clang-format --dry-run --Werror
files '*.sh' '.ci/*' tools/rxe-run bench/bulk bench/compare | xargs shellcheck --external-sources
files '*.py' | xargs flake8 --max-line-length=120
files '*.py' ':!tests' | xargs -r mypy --strict --cache-dir=build/mypy

# Most of clang-tidy's time goes to the standard headers, so it takes the sources in the build's units of one folder
# each, the largest first, and then those that are in no unit.
everything() {
  local units
  units=$(grep -oP '"file": "\K[^"]*UnifiedSource[^"]*' build/lint/compile_commands.json | xargs -d '\n' ls -S)
  echo "$units"
  files '*.cc' | grep -vxFf <(xargs -d '\n' grep -ohP "\"\\Q$(pwd -P)/\\E\\K[^\"]*" <<<"$units")
}

preset=release
(($# > 0)) || preset=lint
build $preset generated
cp tests/.clang-tidy build/$preset/tests/ # for the units there
if (($# > 0)); then printf '%s\n' "$@"; else everything; fi |
  xargs -d '\n' -P "$(nproc)" -n 1 clang-tidy -p build/$preset --quiet \
    --extra-arg=-Wno-ignored-optimization-argument --extra-arg=-Wno-unknown-warning-option \
    --extra-arg=-Wno-sign-conversion --extra-arg=-fno-caret-diagnostics \
    --extra-arg=-Xclang --extra-arg=-analyzer-config --extra-arg=-Xclang --extra-arg=mode=shallow,max-inlinable-size=8
echo "The linters found nothing."
