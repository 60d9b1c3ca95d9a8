# shellcheck shell=bash
# Sourced by the scripts that boot a Debian kernel in QEMU.

guest_9p_options=trans=virtio,version=9p2000.L,msize=512000

# make_initrd KERNEL_ROOT BUSYBOX OUTPUT [MODULE...]
#
# KERNEL_ROOT is a folder into which a kernel package was unpacked. The guest loads the modules, takes the 9p share
# "host" as its root folder under a throw-away overlay, and runs the bash script "boot" of the share "job".
make_initrd() {
  local kernel=$1 busybox=$2 output=$3 tree version module file
  shift 3
  tree=$(mktemp -d)
  version=$(ls "$kernel/lib/modules")
  PATH=$PATH:/sbin depmod -b "$kernel" "$version"
  mkdir -p "$tree"/{bin,modules,host,rw,root}
  cp "$busybox" "$tree/bin/"
  for module in virtio_pci 9pnet_virtio 9p overlay "$@"; do
    PATH=$PATH:/sbin modprobe -d "$kernel" -S "$version" --show-depends "$module"
  done | awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r file; do
    cp "$file" "$tree/modules/" && basename "$file" >>"$tree/modules/order"
  done
  cat >"$tree/init" <<INIT
#!/bin/busybox sh
/bin/busybox --install -s /bin
for m in \$(cat /modules/order); do insmod /modules/\$m; done
mount -t 9p -o $guest_9p_options,ro,cache=loose host /host
mount -t tmpfs tmpfs /rw && mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/host,upperdir=/rw/upper,workdir=/rw/work overlay /root
mount -t proc proc /root/proc && mount -t sysfs sysfs /root/sys && mount -t devtmpfs dev /root/dev
mkdir -p /root/dev/shm /root/run/job && mount -t tmpfs tmpfs /root/dev/shm
ln -s /proc/self/fd /root/dev/fd
mount -t 9p -o $guest_9p_options job /root/run/job
exec switch_root /root /bin/bash /run/job/boot
INIT
  chmod +x "$tree/init"
  (cd "$tree" && find . | cpio --quiet -o -H newc) >"$output"
  rm -rf "$tree"
}
