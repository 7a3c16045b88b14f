#!/bin/bash
# Adds a build of the plug-in, with the command and its files, or removes all that was ever added.
# Usage: install.sh {add|remove}, from the top of the source tree, with the Makefile's BUILT, MPICC,
# PREFIX and DESTDIR in the environment.
set -euo pipefail
# shellcheck source=packaging/files.sh
. packaging/files.sh

prefix=$(realpath --canonicalize-missing --no-symlinks -- "${PREFIX:-$HOME/.local}")
components=$HOME/.openmpi/components
[ -z "${PREFIX-}" ] || components=$prefix/lib/openmpi
root=${DESTDIR-}$prefix
plugin=${DESTDIR-}$components/mca_btl_verbs.so
builds=${DESTDIR-}$components/btl-verbs
modules=$root/share/modulefiles/btl-verbs

tcl_word() { printf '"%s"' "$(printf %s "$1" | sed 's/[][\\$"]/\\&/g')"; }

module_file() {
    echo '#%Module'
    echo "module-whatis {RDMA for Open MPI $1 on plain verbs}"
    echo 'conflict btl-verbs'
    echo "prepend-path PATH $(tcl_word "$prefix/bin")"
    echo "setenv OMPI_MCA_mca_base_component_path $(tcl_word "$components:SYSTEM_DEFAULT")"
    # Unless PMIx has a path of its own it takes that one, complains, and can crash a daemon.
    [[ $1 = 4.* ]] || echo "setenv PMIX_MCA_mca_base_component_path $(tcl_word "$(pmix_directory)/pmix")"
}

remove_if_empty() {
    for directory; do
        [ ! -d "$directory" ] || [ -L "$directory" ] || rmdir --ignore-fail-on-non-empty -- "$directory"
    done
}

case $1 in
add)
    version=$(open_mpi_version)
    # A site can have one version several times, configured differently.
    build=openmpi-$version-$(ask_mpicc libdirs | cksum | cut -d' ' -f1)
    put 644 "$BUILT/libmca_btl_verbs.so" "$builds/$build.so"
    put_link "btl-verbs/$build.so" "$plugin"
    put_command "$root"
    # Those share a module file, unless its last line, with PMIx's directory, differs.
    module=$modules/openmpi-$version
    [ ! -e "$module" ] || [ "$(tail -1 "$module")" = "$(module_file "$version" | tail -1)" ] || module=$modules/$build
    module_file "$version" | put 644 /dev/stdin "$module"
    [ -n "${DESTDIR-}" ] || printf 'Next, run: %q doctor\n' "$prefix/bin/btl-verbs"
    ;;
remove)
    files=("$plugin" "$builds"/openmpi-*.so "$modules"/openmpi-* "$root"/bin/btl-verbs)
    for file in mca-params/*.conf; do files+=("$root/share/btl-verbs/${file##*/}"); done
    rm -fv -- "${files[@]}" "$root"/share/man/man1/btl-verbs{,-*}.1
    remove_if_empty "$builds" "${plugin%/*}" "$modules" "$root/share/btl-verbs"
    # The system's own directories stay, empty or not.
    if [[ ! $root =~ ^/usr(/local)?/*$ ]]; then
        remove_if_empty "${plugin%/*/*}" "$root"/{bin,share/man/man1,share/man,share/modulefiles,share} "$root"
    fi
    ;;
esac
