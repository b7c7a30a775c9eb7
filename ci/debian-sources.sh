# shellcheck shell=bash
# Fetches and builds third-party programs from Debian's source packages. Source ci/lib.sh first.

# Each program as NAME-VERSION, and the Debian suite that has that version, independent of the host's suite.
declare -A DEBIAN_SUITES=(
    [redis-7.0.15]=bookworm
    [redis-8.0.2]=trixie
    [valkey-8.1.1+dfsg1]=trixie
    [wrk-4.1.0]=bookworm
)
# The selected versions. AE_REDIS selects another Redis from DEBIAN_SUITES.
REDIS="${AE_REDIS:-redis-7.0.15}"
VALKEY="valkey-8.1.1+dfsg1"
WRK="wrk-4.1.0"

VALKEY_MAKE_ARGUMENTS=(MALLOC=libc OPTIMIZATION=-O0 valkey-server)
WRK_MAKE_ARGUMENTS=(WITH_LUAJIT=/usr WITH_OPENSSL=/usr VER=debian)

# Prints the directory of a program's unpacked and patched source. It is shared, so build in a copy.
get_debian_source() {
    local program="$1" source_directory="$AE_CACHE/debian/$1" scratch
    [ -n "${DEBIAN_SUITES[$program]:-}" ] || fail "expected one of ${!DEBIAN_SUITES[*]}, got $program"
    if [ ! -d "$source_directory" ]; then
        ensure_packages dpkg-dev debian-archive-keyring || return
        mkdir -p "$AE_CACHE/debian"
        scratch="$(mktemp -d "$source_directory.XXXXXX")" || return
        # Renamed atomically, so that an interrupted download never appears complete.
        # dpkg-source names the directory after the upstream version, so mv fails for any other version.
        fetch_debian_source "$program" "$scratch" >&2 && mv -T "$scratch/$program" "$source_directory"
        rm -rf "$scratch"
        [ -d "$source_directory" ] || fail "cannot get $program from Debian ${DEBIAN_SUITES[$program]}"
    fi
    printf '%s\n' "$source_directory"
}

# Prints AE_DEBIAN_MIRROR, or this machine's Debian mirror, or else the default in apt's templates.
get_debian_mirror() {
    # shellcheck disable=SC2016 # This is apt's variable.
    local mirror="${AE_DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian')}"
    if [ -z "$mirror" ]; then
        ensure_packages python-apt-common || return
        mirror="$(sed -n 's/^BaseURI: //p' /usr/share/python-apt/templates/Debian.info)" || return
    fi
    printf '%s\n' "${mirror%%$'\n'*}"
}

# Uses a private source list and state directory, so that the system's apt state is not modified.
fetch_debian_source() {
    local program="$1" scratch="$2" mirror options
    mkdir -p "$scratch"/apt/{parts,lists/partial,cache}
    mirror="$(get_debian_mirror)" || return
    printf 'deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n' \
        "$mirror" "${DEBIAN_SUITES[$program]}" >"$scratch/apt/list"
    options=(
        -qq
        -o "Dir::Etc::sourcelist=$scratch/apt/list"
        -o "Dir::Etc::sourceparts=$scratch/apt/parts"
        -o "Dir::State::lists=$scratch/apt/lists"
        -o "Dir::Cache=$scratch/apt/cache"
    )
    apt-get "${options[@]}" update &&
        (cd "$scratch" && apt-get "${options[@]}" source --only-source "${program%-*}")
}

# Builds Redis, including src/ae.o, with its unmodified Makefile. Prints the build directory.
build_stock_redis() {
    ensure_packages build-essential pkg-config || return
    if [[ "$REDIS" == redis-7.* ]]; then
        build_stock_program "$REDIS" MALLOC=libc
    else
        ensure_packages libssl-dev || return
        # Its default, -O3, enables link-time optimisation, which makes a relink as slow as a build.
        build_stock_program "$REDIS" MALLOC=libc BUILD_TLS=yes OPTIMIZATION=-O2
    fi
}

# Builds Valkey's server without optimisation, because it is never run. Prints the build directory.
build_stock_valkey() {
    ensure_packages build-essential pkg-config || return
    build_stock_program "$VALKEY" "${VALKEY_MAKE_ARGUMENTS[@]}"
}

# Builds wrk with its unmodified Makefile. Prints the build directory.
build_stock_wrk() {
    ensure_packages build-essential pkg-config libluajit-5.1-dev luajit libssl-dev || return
    build_stock_program "$WRK" "${WRK_MAKE_ARGUMENTS[@]}"
}

# Usage: build_stock_program NAME MAKE_ARGUMENT... Builds a copy of a source package once, and prints its directory.
build_stock_program() {
    local name="$1" build_directory="$AE_CACHE/stock/$1" source_directory
    shift
    if [ ! -e "$build_directory/.built" ]; then
        source_directory="$(get_debian_source "$name")" || return
        log_step "Building $name"
        rm -rf "$build_directory"
        mkdir -p "$AE_CACHE/stock"
        cp -a "$source_directory" "$build_directory"
        make -C "$build_directory" -j "$(nproc)" "$@" >"$build_directory.log" 2>&1 ||
            fail "the build of $name failed; see $build_directory.log"
        touch "$build_directory/.built"
    fi
    printf '%s\n' "$build_directory"
}
