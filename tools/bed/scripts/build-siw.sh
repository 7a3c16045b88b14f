#!/bin/bash
# Builds siw.ko, which Debian's kernel leaves out, from Debian's source package of that series.
# Usage: build-siw.sh KERNEL_DIRECTORY
set -euo pipefail

apt-get download linux-source-6.12
dpkg-deb --extract linux-source-*.deb unpacked
mkdir source
tar -xf unpacked/usr/src/linux-source-6.12.tar.xz -C source --strip-components=5 \
    linux-source-6.12/drivers/infiniband/sw/siw

"$(dirname "$0")/kbuild.sh" "$1" source siw CONFIG_RDMA_SIW=m
rm -r linux-source-*.deb unpacked source
