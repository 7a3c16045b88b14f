#!/bin/bash
# Fills the current directory with Open MPI 5.0's source, unconfigured, from Debian 13's archive.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/lists"
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
echo "deb-src [signed-by=$keyring] http://deb.debian.org/debian trixie main" >"$work/sources.list"

# The host's own package lists stay as they are.
apt_get() {
    (cd "$work" && apt-get -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=- \
        -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" "$@")
}

apt_get update
apt_get source --download-only openmpi
tar -xf "$work"/openmpi_*.orig.tar.?z --no-same-owner --strip-components=1
