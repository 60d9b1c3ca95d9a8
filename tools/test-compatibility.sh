#!/usr/bin/env bash
# Checks that today's tree still talks to the last release, and still builds and runs that release's examples.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/packages.sh

released_commit=c0f5ef0c39224eb4f4378ed6f68cede1f0af1f0a
released=$PWD/build/released/$released_commit

need_packages "${build_packages[@]}" "${test_packages[@]}" git

if [[ ! -d $released/source ]]; then
  if ! git cat-file -e "$released_commit^{commit}" 2>/dev/null; then
    echo "This checkout lacks the released commit, $released_commit. In a shallow clone, run: git fetch --unshallow" >&2
    exit 1
  fi
  # The folder gets its name last, so that an interrupted run leaves no partial source for the next run to reuse.
  mkdir -p "$released/unpacking"
  git archive "$released_commit" | tar -x -C "$released/unpacking"
  mv "$released/unpacking" "$released/source"
fi

# The release's speed is not under test, so it gets the quickest build: no optimisation, and one unit for each folder.
cmake -GNinja -S tests/compatibility -B "$released/build" --log-level=WARNING \
  -DRELEASED_SOURCE="$released/source" -DLIBRARY=released -DCMAKE_UNITY_BUILD=ON >/dev/null
cmake --build "$released/build" >&2
build release

export CQPOLL_BIN=$PWD/build/release/bin CQPOLL_RELEASED=$released
exec python3 -B -m unittest discover -v -s tests/tools -p test_compatibility.py "$@"
