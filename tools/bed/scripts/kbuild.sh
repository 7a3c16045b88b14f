#!/bin/bash
# Builds NAME.ko for the guests' kernel, and puts it in the current directory.
# Usage: kbuild.sh KERNEL_DIRECTORY SOURCE_DIRECTORY NAME [MAKE_VARIABLE...]
set -euo pipefail

# Kbuild cannot work under a path with spaces, which the cache's may have.
work=$(mktemp -d /tmp/kbuild.XXXXXX)
trap 'rm -rf "$work"' EXIT

for package in "$1"/*.deb; do
    dpkg-deb --extract "$package" "$work"
done
cp -r "$2" "$work/module"

headers=$work/usr/src/linux-headers-$(cat "$1/release")
sed -i "s| /usr/src/| $work/usr/src/|" "$headers/Makefile"
make -j"$(nproc)" -C "$headers" M="$work/module" CONFIG_DEBUG_INFO_BTF_MODULES= "${@:4}" modules
strip --strip-debug -o "$3.ko" "$work/module/$3.ko"
