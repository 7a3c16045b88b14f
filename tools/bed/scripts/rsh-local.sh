#!/bin/sh
# mpirun's stand-in for ssh on one host. Two daemons make Open MPI believe in two nodes, once
# each has a session directory of its own.
export TMPDIR="$TMPDIR/$1"
# Shared-memory files are named for the host, so the two would collide in /dev/shm.
export OMPI_MCA_osc_rdma_backing_directory="$TMPDIR" OMPI_MCA_btl_vader_backing_directory="$TMPDIR"
name=node-${1##*.}
shift
mkdir -p "$TMPDIR"
# Open MPI 5 miscounts a node's ranks if two nodes share a name, and its collectives then hang.
case $* in *prted*) exec unshare --uts sh -c "hostname $name; $*" ;; esac
exec sh -c "$*"
