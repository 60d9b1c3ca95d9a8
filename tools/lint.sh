#!/usr/bin/env bash
# Runs every linter, on every file or on the C++ files named.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh
source tools/conda.sh

need_packages "${build_packages[@]}" "${test_packages[@]}" "${bench_packages[@]}" \
  git clang-format clang-tidy shellcheck flake8 mypy
files() { git ls-files --cached --others --exclude-standard -- "$@"; }

python3 -B tools/check_layers.py
files '*.h' '*.cc' | xargs clang-format --dry-run --Werror
files '*.sh' '.ci/*' tools/rxe-run bench/bulk bench/compare bench/grpc | xargs shellcheck --external-sources
files '*.py' | xargs flake8 --max-line-length=120
files '*.py' ':!tests' | xargs -r mypy --strict --cache-dir=build/mypy

# Most of clang-tidy's time goes to the standard headers, so it takes the sources in the build's units of one folder
# each, the largest first, and then those that are in no unit.
units_of() {
  grep -oP '"file": "\K[^"]*UnifiedSource[^"]*' "build/$1/compile_commands.json" | xargs -d '\n' ls -S
}
everything() {
  units_of lint
  files '*.cc' | grep -vxFf <(units_of lint | xargs -d '\n' grep -ohP "\"\\Q$(pwd -P)/\\E\\K[^\"]*")
}

# tidy PRESET CLANG-TIDY [OPTION...]  It reads the files' names from its input.
tidy() {
  cp tests/.clang-tidy "build/$1/tests/" # for the units there
  xargs -r -d '\n' -P "$(nproc)" -n 1 "${@:2}" -p "build/$1" --quiet \
    --extra-arg=-Wno-ignored-optimization-argument --extra-arg=-Wno-unknown-warning-option \
    --extra-arg=-Wno-sign-conversion --extra-arg=-fno-caret-diagnostics \
    --extra-arg=-Xclang --extra-arg=-analyzer-config --extra-arg=-Xclang --extra-arg=mode=shallow,max-inlinable-size=8
}

preset=release
(($# > 0)) || preset=lint
build $preset generated
# The sed drops the gRPC sources, and spares the units, whose absolute paths may have any word in them.
if (($# > 0)); then printf '%s\n' "$@"; else everything; fi | sed "\|^$PWD/|b; /grpc/d" | tidy $preset clang-tidy

# What has "grpc" in its path is built only with conda-forge's gRPC. Abseil's headers need a newer clang-tidy than
# Debian's default, and even that one cannot read conda-forge's standard library, so it is pointed at Debian's.
if (($# == 0)) || [[ $* == *grpc* ]]; then
  need_packages clang-tidy-19
  build_within newest conda generated >&2
  # The same rules apply everywhere, so the checks that only this release has are off. So are two that have changed:
  # one now forbids ignoring what send() returns, and the other spends 20 s in protobuf's headers for each unit.
  later=$(comm -13 <(clang-tidy --list-checks | sort) <(clang-tidy-19 --list-checks | sort) | sed 's/^ */-/' | paste -sd,)
  later+=,-bugprone-unused-return-value,-performance-unnecessary-value-param
  units_of conda | grep -P '/build/conda/.*grpc' |
    tidy conda clang-tidy-19 --checks="$later" --extra-arg=--gcc-toolchain=/usr --extra-arg=--sysroot=/ \
      --extra-arg="-isystem$PWD/build/environments/newest/include"
fi
echo "The linters found nothing."
