#!/bin/bash
# Packs the last commit with all its crates, so that it builds with no network.
# Run it from the top of a checkout, with the Makefile's BUILT in the environment. Prints the archive's path.
set -euo pipefail
name=btl-verbs-$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
mkdir -p "$BUILT"
archive=$(realpath "$BUILT")/$name.tar.gz
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git archive --prefix="$name/" HEAD | tar -x -C "$work"
cd "$work/$name"
cargo vendor --locked --quiet --respect-source-config >/dev/null
mkdir .cargo
cat >.cargo/config.toml <<'CONFIG'
[source.crates-io]
replace-with = "vendored"

[source.vendored]
directory = "vendor"
CONFIG
tar -czf "$archive" -C "$work" --sort=name --owner=0 --group=0 "$name"
echo "$archive"
