#!/bin/busybox sh
# shellcheck shell=dash disable=SC2154 # The kernel's command line sets $share.
# A guest's first process. Lays a throw-away layer over the host's files and enters it.
set -e
/bin/busybox --install -s /bin
while read -r module; do
    insmod "/modules/$module"
done </modules/order

options=trans=virtio,version=9p2000.L,msize=512000
mkdir -p /host /layer /new
mount -t 9p -o "$options,ro,cache=loose" host /host
mount -t tmpfs layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work overlay /new

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs dev /new/dev
mkdir /new/dev/shm /new/dev/pts
mount -t tmpfs shm /new/dev/shm
mount -t devpts pts /new/dev/pts
mount -t tmpfs run /new/run
ln -s /proc/self/fd /new/dev/fd

# Uncached, so that each side sees the other's writes at once.
mkdir -p "/new$share"
mount -t 9p -o "$options" share "/new$share"
exec switch_root /new /bin/sh -c "$(cat /serve)"
