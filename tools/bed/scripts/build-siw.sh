#!/bin/bash
# Builds siw.ko, which Debian's kernel leaves out, from Debian's source package of that series.
# Usage: build-siw.sh KERNEL_DIRECTORY
set -euo pipefail

release=$(cat "$1/release")
result=$PWD/siw.ko

# Kbuild cannot work under a path with spaces, which the cache's may have.
work=$(mktemp -d /tmp/siw.XXXXXX)
trap 'rm -rf "$work"' EXIT
cd "$work"

apt-get download linux-source-6.12
for package in ./*.deb "$1"/*.deb; do
    dpkg-deb --extract "$package" .
done
mkdir siw
tar -xf usr/src/linux-source-6.12.tar.xz -C siw --strip-components=5 \
    linux-source-6.12/drivers/infiniband/sw/siw

headers=$work/usr/src/linux-headers-$release
sed -i "s| /usr/src/| $work/usr/src/|" "$headers/Makefile"
make -j"$(nproc)" -C "$headers" M="$work/siw" CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
strip --strip-debug -o "$result" siw/siw.ko
