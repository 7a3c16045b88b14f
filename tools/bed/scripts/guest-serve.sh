#!/bin/sh
# Runs each script that the host names on the control port, several at a time.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
prlimit --pid $$ --memlock=unlimited --nofile=65536

port=/dev/vport0p1
until [ -e "$port" ]; do
    port=$(echo /dev/vport*p1)
done
while read -r script; do
    sh "$script" </dev/null &
done <"$port"
busybox poweroff -f
