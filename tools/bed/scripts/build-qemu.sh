#!/bin/bash
# Puts Debian's QEMU, with the libraries that the host lacks, in the current directory.
# It is unpacked, never installed: apt would remove a newer qemu-utils to make room for it.
set -euo pipefail

lacking=$(apt-get install --simulate --no-install-recommends qemu-system-x86 | awk '$1 == "Inst" { print $2 }')
printf '%s\n' qemu-system-{x86,common,data} seabios ipxe-qemu "$lacking" | sort -u | xargs apt-get download || {
    echo "The package lists may be out of date: run apt-get update." >&2
    exit 1
}
for package in *.deb; do
    dpkg-deb --extract "$package" .
    rm "$package"
done
