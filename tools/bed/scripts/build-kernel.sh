#!/bin/bash
# Puts Debian's kernel, and the modules that a guest loads, in the current directory.
# The package is unpacked, never installed: the host's boot set-up is left alone.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

wanted=(
    virtio_pci virtio_console virtio_net 9pnet_virtio 9p overlay
    crc32_generic crc32c_generic libcrc32c rdma_ucm rdma_rxe dummy veth sch_netem
)

package=$(apt-cache depends linux-image-6.12-amd64 | grep -om1 'linux-image-6\.12\..*')
release=${package#linux-image-}
base=${release%-amd64}

# The headers are for building modules later, when Debian may have replaced this kernel.
apt-get download "$package" "linux-headers-$release" "linux-headers-$base-common" "linux-kbuild-$base" || {
    echo "The package lists may be out of date: run apt-get update." >&2
    exit 1
}
dpkg-deb --extract linux-image-*.deb unpacked
depmod --basedir unpacked "$release"

mkdir modules
modprobe --dirname unpacked --set-version "$release" --show-depends --all "${wanted[@]}" |
    grep -o '[^/]*\.ko\.xz' | awk '!seen[$0]++' | sed 's/\.xz$//' >modules/order
while read -r module; do
    find unpacked -name "$module.xz" -exec xzcat {} + >"modules/$module"
done <modules/order

mv "unpacked/boot/vmlinuz-$release" vmlinuz
echo "$release" >release
rm -r unpacked linux-image-*.deb
