#!/bin/bash
# Packs the guests' initial file system into ./initrd.
# Usage: build-initrd.sh KERNEL_DIRECTORY SCRIPT_DIRECTORY
set -euo pipefail

mkdir -p tree/bin
cp /bin/busybox tree/bin/
cp -r "$1/modules" tree/
(cd tree/modules && "$2/kbuild.sh" "$1" "$2/../kernel" stale_breakpoints W=1)
echo stale_breakpoints.ko >>tree/modules/order
cp "$2/guest-init.sh" tree/init
cp "$2/guest-serve.sh" tree/serve
(cd tree && find . | busybox cpio -o -H newc -R 0:0) >initrd
rm -r tree
