#!/usr/bin/env bash
# Cross-builds for aarch64, and runs the runtime, transport and URMA tests on Debian's arm64 kernel in QEMU:
#   tools/test-arm64.sh [CTEST OPTIONS]
#
# QEMU's user mode would not do, as it lacks the robust futexes and the madvise() calls that the mock relies on.
# docs/platforms.md says what emulation cannot show.
set -euo pipefail
cd -P "$(dirname "$0")/.."
source tools/packages.sh
source tools/guest.sh

need_packages g++-aarch64-linux-gnu cmake ninja-build pkg-config python3 qemu-system-arm cpio kmod xz-utils
sysroot=$PWD/build/arm64-sysroot # also the guest's root folder
sysroot_packages=("${library_packages[@]/BOOST/$(boost_release)}" libgtest-dev librapidcheck-dev libc6-dev
  linux-image-arm64 busybox-static cmake bash dash coreutils)
programs=(cqpoll runtime_test transport_test transport_faults_test urma_test lifetime_test conformance_test)
tests='^(runtime|transport|transport_faults|transport.tcp|conformance|lifetime|urma|urma.transport|urma.faults)$'

# apt gets a state of its own, in which nothing is installed, so the host's packages are not touched.
unpack_sysroot() {
  local state=$sysroot.apt package link
  local options=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State="$state"
    -o Dir::State::status="$state/status" -o Dir::Cache="$state" -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1)
  rm -rf "$sysroot" "$state"
  mkdir -p "$sysroot" "$state"/{lists,archives}/partial
  touch "$state/status"
  apt-get "${options[@]}" update || true # a source without arm64 packages must not stop the rest
  apt-get "${options[@]}" install --yes --download-only --no-install-recommends "${sysroot_packages[@]}"
  for package in "$state"/archives/*.deb; do dpkg -x "$package" "$sysroot"; done
  rm -rf "$state"

  # An absolute link would lead the linker to the host's files.
  find "$sysroot" -type l -lname '/*' | while read -r link; do
    ln -sfn "$(realpath -ms --relative-to="$(dirname "$link")" "$sysroot$(readlink "$link")")" "$link"
  done
  echo '127.0.0.1 localhost' >"$sysroot/etc/hosts"
  mkdir -p "$sysroot"/{proc,sys,dev,run,tmp}
  make_initrd "$sysroot" "$sysroot/bin/busybox" "$sysroot/initrd.cpio"
  echo "${sysroot_packages[*]}" >"$sysroot/packages"
}
[[ $(cat "$sysroot/packages" 2>/dev/null) == "${sysroot_packages[*]}" ]] || unpack_sysroot
unset CCACHE_BASEDIR # with it, CMake mistakes the sysroot's folders, and mixes the headers of two C libraries
build arm64 "${programs[@]}"

job=$(mktemp -d)
trap 'rm -rf "$job"' EXIT
cat >"$job/boot" <<BOOT
export PATH=/usr/bin:/bin
busybox ip link set lo up
mkdir -p ${PWD@Q} && busybox mount -t 9p -o $guest_9p_options,ro,cache=loose project ${PWD@Q}
mkdir /tmp/tests && cp ${PWD@Q}/build/arm64/tests/CTestTestfile.cmake /tmp/tests # CTest writes beside that file
ctest --test-dir /tmp/tests --output-on-failure --no-tests=error -R ${tests@Q} ${*@Q} </dev/null 2>&1 | cat
echo \${PIPESTATUS[0]} >/run/job/status
sync; busybox poweroff -f
BOOT
timeout --foreground 3600 qemu-system-aarch64 -machine virt -accel tcg,thread=multi -cpu neoverse-n1 -smp 2 -m 6G \
  -nodefaults -nic none -display none -serial stdio -no-reboot \
  -kernel "$sysroot"/boot/vmlinuz-* -initrd "$sysroot/initrd.cpio" -append "quiet loglevel=0 panic=-1 mitigations=off" \
  -virtfs "local,path=$sysroot,mount_tag=host,security_model=none,readonly=on,multidevs=remap" \
  -virtfs "local,path=$PWD,mount_tag=project,security_model=none,readonly=on,multidevs=remap" \
  -virtfs "local,path=$job,mount_tag=job,security_model=none" </dev/null | sed -u 's/\r$//; /reboot: Power down/d'
[[ -f $job/status ]] || { echo "The guest stopped before the tests ended." >&2 && exit 125; }
exit "$(cat "$job/status")"
