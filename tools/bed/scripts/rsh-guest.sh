#!/bin/sh
# mpirun's stand-in for ssh between guests: runs a command on the other, as this one was run.
host=$1
shift
export BED_REMOTE_COMMAND="$*"
{
    export -p
    # shellcheck disable=SC2016 # The other guest's shell expands these.
    echo 'cd "$PWD" && eval "exec $BED_WRAPPER" '\''sh -c "$BED_REMOTE_COMMAND"'\'' </dev/null 2>&1'
} | /run/busybox nc "$host" 514
