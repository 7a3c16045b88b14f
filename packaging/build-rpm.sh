#!/bin/bash
# Builds an RPM from the source archive, for the Open MPI of MPICC and OMPI_SOURCE.
# Run it from the top of a checkout, with the Makefile's BUILT in the environment. Prints the package's path.
set -euo pipefail
archive=$(packaging/build-archive.sh)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The wrapper tells what it is by its name, so links stay. The spec gives this to a shell.
mpicc=$(realpath --no-symlinks "$(command -v "${MPICC:-mpicc}")")${OMPI_SOURCE:+:$(realpath "$OMPI_SOURCE")}
mpicc=$(printf %q "$mpicc")
options=(--define "_topdir $work" --define "mpicc ${mpicc//%/%%}")
# On a host that RPM does not manage, its database knows of no compiler.
rpm --quiet --query rpm || options+=(--nodeps)
rpmbuild -tb "${options[@]}" "$archive" >&2
package=$(echo "$work"/RPMS/*/*.rpm)
mv "$package" "${archive%/*}"
echo "${archive%/*}/${package##*/}"
