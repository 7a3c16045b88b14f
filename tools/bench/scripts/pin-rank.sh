#!/bin/sh
# Runs rank 0 on one CPU and rank 1 on another. Two daemons on one host would choose the same.
# Usage: pin-rank.sh CPU CPU COMMAND...
if [ "$OMPI_COMM_WORLD_RANK" = 0 ]; then cpu=$1; else cpu=$2; fi
shift 2
exec taskset --cpu-list "$cpu" "$@"
