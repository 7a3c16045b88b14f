#!/bin/sh
# Runs one command under a time limit, leaving what it did in the files RECORD.*.
# Usage: supervise.sh RECORD SECONDS COMMAND...
record=$1 seconds=$2
shift 2
timeout --kill-after=5 "$seconds" "$@" >"$record.out" 2>"$record.err" </dev/null &
command=$!
echo $command >"$record.pid"

# On the host, descriptor 3 is a pipe that closes when its owner is dropped or dies.
if [ -p /dev/fd/3 ]; then
    { read -r _ <&3 || kill $command; } &
    watcher=$!
fi
wait $command
echo $? >"$record.status"
[ -z "${watcher-}" ] || kill "$watcher"
