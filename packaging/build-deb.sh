#!/bin/bash
# Packs a release build as a .deb that puts the plug-in among Open MPI's own components.
# Usage: build-deb.sh BUILD_DIRECTORY, from the top of the source tree. Prints the package's path.
set -euo pipefail
umask 022
built=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/btl-verbs

mpicc=$(command -v "${MPICC:-mpicc}")
info=$("$(dirname "$mpicc")/ompi_info" --parsable --all)
components=$(sed -n '/^path:pkglibdir:/{s///p;q}' <<<"$info")
IFS=. read -r major minor _ < <(sed -n 's/^ompi:version:full://p' <<<"$info")
version=$("$built/btl-verbs" --version | cut -d' ' -f2)+openmpi$major.$minor
architecture=$(dpkg --print-architecture)

install -D -s -m 644 "$built/libmca_btl_verbs.so" "$root$components/mca_btl_verbs.so"
install -D -s "$built/btl-verbs" "$root/usr/bin/btl-verbs"
install -D -m 644 -t "$root/usr/share/man/man1" packaging/btl-verbs.1
gzip -9n "$root/usr/share/man/man1/btl-verbs.1"
install -D -m 644 -t "$root/usr/share/btl-verbs" mca-params/*.conf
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
Section: net
Priority: optional
Description: RDMA transport for Open MPI $major.$minor on plain verbs
 A plug-in that carries MPI messages and one-sided operations over InfiniBand,
 RoCE and iWARP, and a command that diagnoses hosts and tests the fabric.
CONTROL

package=$built/btl-verbs_${version}_$architecture.deb
dpkg-deb --root-owner-group --build "$root" "$package" >/dev/null
echo "$package"
