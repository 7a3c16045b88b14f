#!/bin/bash
# Fills the current directory with mpi4py's source from PyPI, translated to C, in `mpi4py`, and
# with what builds it, in `tools`. Both suit any Python and any MPI.
set -euo pipefail

version=4.1.2
sha256=56860286dc45f20e8821e93cb06669e30462348bf866f685553fa4b712d58d02

/usr/bin/python3 -m venv venv
venv/bin/pip install --target tools setuptools==80.9.0 cython==3.1.8
export PYTHONPATH=$PWD/tools
venv/bin/pip download --no-deps --no-build-isolation --no-binary mpi4py "mpi4py==$version"
sha256sum --check <<<"$sha256  mpi4py-$version.tar.gz"
tar -xf "mpi4py-$version.tar.gz" --no-same-owner --one-top-level=mpi4py --strip-components=1
cd mpi4py
/usr/bin/python3 setup.py build_src
