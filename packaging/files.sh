#!/bin/bash
# What every way of installing shares. Source it at the top of the source tree, with the Makefile's
# BUILT and MPICC in the environment.

ask_mpicc() { "${MPICC:-mpicc}" "--showme:$1" 2>&1; }
open_mpi_version() { ask_mpicc version | sed -n 's/.*Open MPI \([^ ]*\).*/\1/p'; }
ompi_info_path() { echo "$(dirname "$(command -v "${MPICC:-mpicc}")")/ompi_info"; }

# The directory of the PMIx library that Open MPI 5 or later links to.
pmix_directory() {
    local library
    library=$(ldd "$(ompi_info_path)" 2>/dev/null | awk '$1 ~ /^libpmix\./ && $3 ~ /^\// { print $3 }')
    [ -z "$library" ] || dirname "$(realpath "$library")"
}

# put MODE SOURCE DESTINATION
put() {
    install -D -m "$1" -- "$2" "$3"
    echo "Installed $3"
}

# put_link TARGET DESTINATION
put_link() {
    mkdir -p -- "$(dirname "$2")"
    ln -sfn -- "$1" "$2"
    echo "Installed $2, a link to $1"
}

# put_command ROOT: all that is the same for any Open MPI.
put_command() {
    local file pages
    put 755 "$BUILT/btl-verbs" "$1/bin/btl-verbs"
    pages=$(mktemp -d)
    "$BUILT/btl-verbs" man "$pages"
    for file in "$pages"/*.1; do
        put 644 "$file" "$1/share/man/man1/${file##*/}"
    done
    rm -r "$pages"
    for file in mca-params/*.conf; do
        put 644 "$file" "$1/share/btl-verbs/${file##*/}"
    done
}

open_mpis_components() { "$(ompi_info_path)" --parsable --path pkglibdir | sed 's/^path:pkglibdir://'; }

# put_among_components STAGE: the plug-in, where this Open MPI finds it with no setting.
put_among_components() {
    local plugin settings
    plugin=$(open_mpis_components)/mca_btl_verbs.so
    put 755 "$BUILT/libmca_btl_verbs.so" "$1$plugin"
    # Debian 13's mpirun gives the ranks the component path of PMIx's settings in place of Open MPI's.
    # PMIx itself ignores the file there.
    settings=$(pmix_directory)/../share/pmix-mca-params.conf
    if [[ $(open_mpi_version) = 5.* && -e $settings ]]; then
        sed -n 's/^mca_base_component_path *= *\(\/[^:]*\)$/\1/p' "$settings" |
            while read -r directory; do put_link "$plugin" "$1$directory/mca_btl_verbs.so"; done
    fi
}
