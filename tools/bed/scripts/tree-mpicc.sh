#!/bin/bash
# Answers `mpicc --showme...` for the Open MPI in the tree $BED_TREE with paths that hold outside
# it, so that the host's compilers can build the plug-in against that Open MPI.
set -euo pipefail
answer=$("$(dirname "$0")/enter-tree.sh" "$BED_TREE" mpicc "$@")
echo "${answer//\/usr\//$BED_TREE/usr/}"
