#!/bin/sh
# Gives a freshly booted guest its name, links and RDMA devices.
# Usage: guest-setup.sh NAME NUMBER GUESTS DRIVER DEVICES MTU [DIRECTORY_TO_OPEN...]
set -eu
name=$1 number=$2 guests=$3 driver=$4 devices=$5 mtu=$6
shift 6

echo "$name" >/proc/sys/kernel/hostname
rm -f /etc/hosts /etc/resolv.conf
printf '127.0.0.1 localhost\n198.19.0.1 guest-a\n198.19.0.2 guest-b\n' >/etc/hosts
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad

links() {
    echo "link set lo up"
    for device in $(seq 0 $((devices - 1))); do
        if [ "$guests" = 1 ]; then
            echo "link add net$device type dummy"
        else
            echo "link set eth$((device + 1)) name net$device"
        fi
        echo "address add 198.18.$device.$number/24 dev net$device"
        echo "link set net$device mtu $mtu up"
    done
    if [ "$guests" = 1 ]; then
        echo "link add control type dummy"
    else
        echo "link set eth0 name control"
    fi
    echo "address add 198.19.0.$number/24 dev control"
    echo "link set control up"
}
links | ip -batch -

[ "$driver" = rxe ] || busybox insmod "$SIW_MODULE"
for device in $(seq 0 $((devices - 1))); do
    rdma link add "$driver$device" type "$driver" netdev "net$device"
done

# An ordinary user must reach the project and the cache, even under root's home.
chmod a+x "$@"

# rsh-guest.sh needs its client even where another tree covers /usr.
cp /bin/busybox /run/
[ "$number" = 1 ] || busybox nc -l -l -p 514 -e /bin/sh >/dev/null 2>&1 &

# Until stale_breakpoints.ko is loaded, a second CPU can panic the kernel.
for cpu in /sys/devices/system/cpu/cpu*/online; do
    [ ! -e "$cpu" ] || echo 1 >"$cpu"
done
