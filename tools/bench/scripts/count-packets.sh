#!/bin/sh
# Runs a rank, then says how many packets this host's RDMA ports sent meanwhile.
count() {
    packets=0
    for port in /sys/class/infiniband/*/ports/*; do
        for counter in "$port/counters/port_xmit_packets" "$port/hw_counters/sent_pkts"; do
            if [ -r "$counter" ] && read -r sent <"$counter"; then
                case $sent in *[!0-9]*) ;; *) packets=$((packets + sent)) ;; esac
            fi
        done
    done
}

count
before=$packets
"$@" || exit
count
echo "bench: packets=$((packets - before))" >&2
