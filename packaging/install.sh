#!/bin/bash
# Adds or removes the plug-in, the command, its manual page and the tuning files.
# Usage: install.sh {add|remove}, from the top of the source tree, with the Makefile's BUILT,
# PREFIX and DESTDIR in the environment.
set -euo pipefail

prefix=${PREFIX:-$HOME/.local}
root=${DESTDIR-}$prefix
if [ -n "${PREFIX-}" ]; then
    components=$root/lib/openmpi
else
    components=${DESTDIR-}$HOME/.openmpi/components
fi

# each_file FUNCTION: calls it with the mode, source and destination of everything installed.
each_file() {
    "$1" 644 "$BUILT/libmca_btl_verbs.so" "$components/mca_btl_verbs.so"
    "$1" 755 "$BUILT/btl-verbs" "$root/bin/btl-verbs"
    "$1" 644 packaging/btl-verbs.1 "$root/share/man/man1/btl-verbs.1"
    for file in mca-params/*.conf; do
        "$1" 644 "$file" "$root/share/btl-verbs/${file##*/}"
    done
}

add_file() { install -D -m "$1" -- "$2" "$3"; }
remove_file() { rm -f -- "$3"; }

remove_if_empty() {
    for directory; do
        [ ! -d "$directory" ] || [ -L "$directory" ] || rmdir --ignore-fail-on-non-empty -- "$directory"
    done
}

case $1 in
add)
    each_file add_file
    echo "Installed $components/mca_btl_verbs.so"
    [ -n "${DESTDIR-}" ] || printf 'Next, run: %q doctor\n' "$prefix/bin/btl-verbs"
    ;;
remove)
    each_file remove_file
    remove_if_empty "$components" "$root/share/btl-verbs"
    # The system's own directories stay, empty or not.
    if [[ ! $root =~ ^/usr(/local)?/*$ ]]; then
        remove_if_empty "${components%/*}" "$root"/{bin,share/man/man1,share/man,share}
    fi
    [ -n "${PREFIX-}" ] || remove_if_empty "$root"
    ;;
esac
