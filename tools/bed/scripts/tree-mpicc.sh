#!/bin/bash
# Answers `mpicc --showme...` for the Open MPI in the tree $BED_TREE with paths that hold outside
# it, so that the host's compilers can build the plug-in against that Open MPI.
set -euo pipefail
answer=$("$(dirname "$0")/enter-tree.sh" "$BED_TREE" mpicc "$@")

# Open MPI's internal headers include PMIx's, and the host's are of another version.
pmix=/usr/lib/x86_64-linux-gnu/pmix2/include
case $1 in
*showme:incdirs) answer+=" $pmix" ;;
*showme:compile) answer+=" -I$pmix" ;;
esac
echo "${answer//\/usr\//$BED_TREE/usr/}"
