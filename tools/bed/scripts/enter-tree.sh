#!/bin/sh
# Runs a command with another Debian's /usr and /etc over the host's, in a private mount
# namespace. Unlike chroot, this keeps every other path where it was.
# Usage: enter-tree.sh TREE COMMAND...
[ "$(id -u)" = 0 ] || as_root=--map-root-user

# shellcheck disable=SC2016 # The inner shell expands these.
exec unshare ${as_root:+"$as_root"} --mount sh -ec '
    mount --no-mtab --bind /etc/hosts "$0/etc/hosts"
    mount --no-mtab --rbind "$0/etc" /etc
    mount --no-mtab --bind "$0/usr" /usr
    exec "$@"' "$@"
