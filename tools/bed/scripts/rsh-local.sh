#!/bin/sh
# mpirun's stand-in for ssh on one host. Two daemons make Open MPI believe in two nodes, once
# each has a session directory of its own.
export TMPDIR="$TMPDIR/$1"
shift
mkdir -p "$TMPDIR"
exec sh -c "$*"
