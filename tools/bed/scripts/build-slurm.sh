#!/bin/bash
# Puts the packages of Debian's Slurm, with those that it needs and the host lacks, in the current
# directory. They are unpacked only in a guest: installing them would start daemons on the host.
set -euo pipefail

packages=(slurmctld slurmd slurm-client munge)
lacking=$(apt-get install --simulate --no-install-recommends "${packages[@]}" | awk '$1 == "Inst" { print $2 }')
printf '%s\n' "${packages[@]}" "$lacking" | sort -u | xargs apt-get download
