#!/bin/bash
# Packs a release build as a .deb that puts the plug-in among Open MPI's own components.
# Run it from the top of the source tree, with the Makefile's BUILT and MPICC in the environment.
# Prints the package's path.
set -euo pipefail
umask 022
# shellcheck source=packaging/files.sh
. packaging/files.sh
built=$(realpath "$BUILT")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/btl-verbs

components=$(open_mpis_components)
IFS=. read -r major minor _ < <(open_mpi_version)
version=$("$built/btl-verbs" --version | cut -d' ' -f2)+openmpi$major.$minor
architecture=$(dpkg --print-architecture)

put_among_components "$root" >/dev/null
put_command "$root/usr" >/dev/null
strip "$root/usr/bin/btl-verbs" "$root$components/mca_btl_verbs.so"
chmod 644 "$root$components/mca_btl_verbs.so"
gzip -9n "$root"/usr/share/man/man1/*
install -D -m 644 -t "$root/usr/share/doc/btl-verbs" docs/*.md
install -D -m 644 -t "$root/usr/share/doc/btl-verbs/figures" docs/figures/*.svg
install -m 644 LICENSE "$root/usr/share/doc/btl-verbs/copyright"

# dpkg-shlibdeps wants a source package around it. It would also warn of each Open MPI symbol,
# which the plug-in finds in the process that loads it.
touch "$work/debian/control"
mkdir "$root/DEBIAN"
depends=$(cd "$work" && dpkg-shlibdeps -O --warnings=0 --ignore-missing-info \
    "$root/usr/bin/btl-verbs" "$root$components/mca_btl_verbs.so")
depends="${depends#shlibs:Depends=}, ibverbs-providers"

# An Open MPI that was built by hand belongs to no package.
if owner=$(dpkg-query --search "$(realpath "$components")" 2>/dev/null); then
    owner=${owner%%[:,]*}
    depends+=", $owner (>= $major.$minor), $owner (<< $major.$((minor + 1))~)"
fi

cat >"$root/DEBIAN/control" <<CONTROL
Package: btl-verbs
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-btl-verbs contributors} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk "$root" | cut -f1)
Depends: $depends
Suggests: libopenmpi-dev
Section: net
Priority: optional
Description: RDMA transport for Open MPI $major.$minor on plain verbs
 A plug-in that carries MPI messages and one-sided operations over InfiniBand,
 RoCE and iWARP, and a command that diagnoses hosts and tests the fabric.
CONTROL

package=$built/btl-verbs_${version}_$architecture.deb
dpkg-deb --root-owner-group --build "$root" "$package" >/dev/null
echo "$package"
