#!/bin/sh
# Makes this guest one node of a cluster of two, with the controller on the first.
# Usage: start-slurm.sh PACKAGE_DIRECTORY
set -eu
for package in "$1"/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x -C / --keep-directory-symlink
done
# The packages' scripts would make these links.
for daemon in slurmctld slurmd slurmstepd; do
    ln -s "$daemon-wlm" "/usr/sbin/$daemon"
done
ldconfig -n /usr/lib/x86_64-linux-gnu
mkdir -p /etc/slurm /etc/munge /run/munge /var/lib/munge /var/log/munge /var/spool/slurm /var/spool/slurmd
echo 'These guests have no network but each other.' >/etc/munge/munge.key
chmod 600 /etc/munge/munge.key
munged --force
# The plug-in for version 2 needs systemd.
echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf

cat >/etc/slurm/slurm.conf <<CONF
ClusterName=guests
SlurmctldHost=guest-a
SlurmUser=root
StateSaveLocation=/var/spool/slurm
MpiDefault=pmix
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MessageTimeout=60
SlurmdParameters=config_overrides
NodeName=guest-a,guest-b CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
# Each daemon has a session of its own, so it outlives this command.
[ "$(hostname)" != guest-a ] || slurmctld
# The second node has the limit that systemd gives a service by default.
[ "$(hostname)" = guest-a ] || prlimit --pid $$ --memlock=8388608
slurmd
