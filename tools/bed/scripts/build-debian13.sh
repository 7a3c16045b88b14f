#!/bin/bash
# Fills the current directory with a Debian 13 tree that holds Open MPI 5.0.
set -euo pipefail

packages=(
    ca-certificates gcc libc6-dev make openmpi-bin libopenmpi-dev
    ibverbs-providers librdmacm-dev iproute2 python3-dev python3-venv
)

# Going through tar leaves the files owned by the caller, root or not.
mmdebstrap --variant=apt --format=tar --include="${packages[*]}" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt=force-unsafe-io \
    trixie - "deb http://deb.debian.org/debian trixie main" |
    tar -x --no-same-owner --exclude=./dev
