# shellcheck shell=bash
# Sourced by the other scripts: the Debian packages for each job, and how to get them.
# shellcheck disable=SC2034

build_packages=(g++ cmake ninja-build pkg-config libibverbs-dev librdmacm-dev libgflags-dev libgoogle-glog-dev
  libhwloc-dev libboost1.81-dev libboost-json1.81-dev)
adapter_packages=(libprotobuf-dev protobuf-compiler libthrift-dev thrift-compiler prometheus-cpp-dev zlib1g-dev)
test_packages=("${adapter_packages[@]}" libgtest-dev librapidcheck-dev libssl-dev python3 ibverbs-utils spin perftest
  rdmacm-utils ucx-utils rdma-core python3-pyverbs)
bench_packages=(libbenchmark-dev libgrpc++-dev protobuf-compiler-grpc)

# Installs those of the named packages that are missing, or says which they are.
need_packages() {
  local package missing=() as_root=()
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian, so nothing is installed for you. You need what Debian 12 calls: $*" >&2
    return
  fi
  for package in "$@"; do
    dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)); then
    as_root=(sudo)
    if ! command -v sudo >/dev/null || ! { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; then
      echo "Packages are missing. As root, run: apt-get install ${missing[*]}" >&2
      return 1
    fi
  fi
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq >&2 || true # one broken source must not stop the rest
  if ! "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends --no-remove "${missing[@]}" >/dev/null; then
    echo "That failed, or would have removed other packages. As root, run: apt-get install ${missing[*]}" >&2
    return 1
  fi
}

# build PRESET [TARGET...]
build() {
  local preset=$1
  shift
  cmake --preset "$preset" --log-level=WARNING >/dev/null
  cmake --build --preset "$preset" ${1:+--target "$@"} >&2
}
