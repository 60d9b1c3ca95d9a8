# shellcheck shell=bash
# Sourced by the other scripts: the Debian packages for each job, and how to get them.
# shellcheck disable=SC2034

# In these lists, BOOST stands for what boost_release prints.
library_packages=(libibverbs-dev librdmacm-dev libgflags-dev libgoogle-glog-dev libhwloc-dev libboostBOOST-dev
  libboost-jsonBOOST-dev)
build_packages=(g++ cmake ninja-build pkg-config "${library_packages[@]}")
adapter_packages=(libprotobuf-dev protobuf-compiler libthrift-dev thrift-compiler prometheus-cpp-dev zlib1g-dev)
programs_of_tests=(python3 ibverbs-utils spin perftest rdmacm-utils ucx-utils libfabric-bin rdma-core
  python3-pyverbs iproute2)
test_packages=("${adapter_packages[@]}" libgtest-dev librapidcheck-dev libssl-dev "${programs_of_tests[@]}")
bench_packages=(libbenchmark-dev)

is_installed() { dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null | grep -qx installed; }

# Boost's packages have its release in their names: 1.81 on Debian 12, and 1.83 on Debian 13 and Ubuntu 24.04. Two
# releases cannot be installed together, so this prints the installed one, or else the oldest on offer that will do.
boost_release() {
  local release releases
  mapfile -t releases < <(seq -f 1.%g 81 120)
  for release in "${releases[@]}"; do
    ! is_installed "libboost$release-dev" || { echo "$release" && return; }
  done
  release=$(apt-cache pkgnames libboost-json | grep -oP '^libboost-json\K[0-9.]+(?=-dev$)' |
    grep -xFf <(printf '%s\n' "${releases[@]}") | sort -V | sed -n 1p) || true
  echo "${release:-1.81}"
}

# Prints those of the named packages that are not installed.
missing_packages() {
  local package
  for package in "${@/BOOST/$(boost_release)}"; do
    is_installed "$package" || echo "$package"
  done
}

# Installs those of the named packages that are missing, or says which they are.
need_packages() {
  local missing as_root=()
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian, so nothing is installed for you. You need what Debian 12 calls: ${*/BOOST/1.81}" >&2
    return
  fi
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]} > 0)) || return 0

  if ((EUID != 0)); then
    as_root=(sudo)
    if ! command -v sudo >/dev/null || ! { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; then
      echo "Packages are missing. As root, run: apt-get install ${missing[*]}" >&2
      return 1
    fi
  fi
  "${as_root[@]}" apt-get update -qq >&2 || true   # one broken source must not stop the rest
  mapfile -t missing < <(missing_packages "$@") # a new system had no list of Boost's packages until now
  echo "Installing ${missing[*]}" >&2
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
