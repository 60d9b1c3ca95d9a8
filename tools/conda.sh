# shellcheck shell=bash
# Sourced by the scripts that use conda-forge: how to make an environment, and to build in it.

need_micromamba() {
  if ! command -v micromamba >/dev/null; then
    echo "This needs micromamba, a single program, on the PATH. To get it, follow" >&2
    echo "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2
    echo "or, if you have conda, run: conda install -c conda-forge micromamba" >&2
    exit 1
  fi
}

# within ENVIRONMENT COMMAND...  The environment is made from tools/conda/ENVIRONMENT.yml, and again if that changes.
within() {
  local file=tools/conda/$1.yml prefix=$PWD/build/environments/$1
  shift
  need_micromamba
  if ! cmp -s "$file" "$prefix/environment.yml"; then
    rm -rf "$prefix"
    local options=(--yes --override-channels --channel conda-forge --prefix "$prefix")
    echo "Making the environment $prefix" >&2
    micromamba create "${options[@]}" --file "$file" >/dev/null
    # RapidCheck's package would dictate the version of GoogleTest, which the part of it that we use does not need.
    micromamba install "${options[@]}" --no-deps rapidcheck >/dev/null
    cp "$file" "$prefix/environment.yml"
  fi
  micromamba run --prefix "$prefix" "$@"
}

# build_within ENVIRONMENT PRESET [TARGET...]
build_within() {
  within "$1" cmake --preset "$2" --log-level=WARNING >/dev/null
  within "$1" cmake --build --preset "$2" ${3:+--target "${@:3}"}
}
