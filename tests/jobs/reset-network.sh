#!/bin/sh
# Puts a guest's two links back as they booted, with a new RDMA device on the first DEVICES.
# Usage: reset-network.sh GUEST_NUMBER DRIVER DEVICES
set -eu
guest=$1 driver=$2 devices=$3

for device in /sys/class/infiniband/*; do
    [ ! -e "$device" ] || rdma link delete "${device##*/}"
done

if [ -e /run/netns/router ]; then
    ip link delete routed0
    ip -netns router link set net0 netns 1
    ip netns delete router
fi

# Soft-RoCE fails a connection whose packet meets the gap while a queue discipline is swapped. So
# netem is always there, and tests only change its settings.
tc -batch - <<END
qdisc replace dev net0 root pfifo
qdisc replace dev net0 root handle 1: netem
qdisc replace dev control root pfifo
qdisc delete dev control root
END

for link in 0 1; do
    echo "link set net$link down"
    echo "address flush dev net$link"
    echo "address add 198.18.$link.$guest/24 dev net$link"
    echo "link set net$link mtu 9000 up"
done | ip -batch -

for link in 0 1; do
    [ "$link" -ge "$devices" ] || rdma link add "$driver$link" type "$driver" netdev "net$link"
done
