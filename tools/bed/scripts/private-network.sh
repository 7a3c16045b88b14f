#!/bin/sh
# Runs a command in a network namespace whose one link, `control`, leads nowhere.
# Open MPI 5's launcher refuses to confine itself to loopback, but accepts this.
[ "$(id -u)" = 0 ] || as_root=--map-root-user

exec unshare ${as_root:+"$as_root"} --net sh -ec '
    ip link set lo up
    ip link add control type veth peer name far-end
    ip address add 198.19.0.1/24 dev control
    ip link set far-end up
    ip link set control up
    exec "$@"' sh "$@"
