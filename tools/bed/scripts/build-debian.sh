#!/bin/bash
# Fills the current directory with a tree of another Debian, which holds its Open MPI.
# Usage: build-debian.sh SUITE
set -euo pipefail

packages=(
    ca-certificates dpkg-dev gcc libc6-dev make openmpi-bin libopenmpi-dev
    ibverbs-providers librdmacm-dev iproute2 python3-dev python3-venv
)

# Going through tar leaves the files owned by the caller, root or not. A mirror's copy of testing
# can be older than the week for which its index is valid.
mmdebstrap --variant=apt --format=tar --include="${packages[*]}" \
    --aptopt='Acquire::Check-Valid-Until "false"' \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt=force-unsafe-io \
    "$1" - "deb http://deb.debian.org/debian $1 main" |
    tar -x --no-same-owner --exclude=./dev
