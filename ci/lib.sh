# shellcheck shell=bash
# Functions for all scripts in this directory. Sourcing this file changes to the repository's root.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The directory for downloads and third-party builds, outside the repository.
export AE_CACHE="${AE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ae}"
mkdir -p "$AE_CACHE"

log_step() {
    printf '\n== %s\n' "$*" >&2
}

fail() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

run_as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Usage: ensure_packages PACKAGE... Installs each Debian package that is missing.
ensure_packages() {
    command -v dpkg-query >/dev/null || {
        printf 'note: dpkg-query was not found; install the equivalents of these Debian packages: %s\n' "$*" >&2
        return 0
    }
    local missing_packages=() package
    for package in "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing_packages+=("$package")
    done
    [ "${#missing_packages[@]}" -gt 0 ] || return 0
    run_as_root apt-get update -qq >&2
    run_as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing_packages[@]}" >&2
}

# Usage: get_system_libraries PREFIX. Prints the linker flags that rustc reported for the libae.a in PREFIX.
get_system_libraries() {
    sed -n 's/^Libs.private: //p' "$1/lib/pkgconfig/ae.pc"
}
