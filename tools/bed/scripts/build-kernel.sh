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
apt-get download "$package"
dpkg-deb --extract ./*.deb unpacked
depmod --basedir unpacked "$release"

mkdir modules
modprobe --dirname unpacked --set-version "$release" --show-depends --all "${wanted[@]}" |
    grep -o '[^/]*\.ko\.xz' | awk '!seen[$0]++' | sed 's/\.xz$//' >modules/order
while read -r module; do
    find unpacked -name "$module.xz" -exec xzcat {} + >"modules/$module"
done <modules/order

mv "unpacked/boot/vmlinuz-$release" vmlinuz
echo "$release" >release
rm -r unpacked ./*.deb
