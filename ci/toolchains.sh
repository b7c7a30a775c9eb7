# shellcheck shell=bash
# Finds or installs other toolchains and tools for the matrix scripts. Source it after lib.sh.

# Prints the workspace's minimum supported Rust version, such as 1.100.0.
get_oldest_rust_version() {
    sed -n 's/^rust-version = "\(.*\)"$/\1.0/p' Cargo.toml
}

# Installs conda-forge packages under the cache, once, and prints their prefix.
# Usage: install_conda_packages NAME [micromamba arguments...]
install_conda_packages() {
    local prefix="$AE_CACHE/$1"
    shift
    if [ ! -e "$prefix/.complete" ]; then
        command -v micromamba >/dev/null || fail "install rustup or micromamba, to fetch: $*"
        rm -rf "$prefix"
        micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$@" >&2 ||
            fail "micromamba could not install: $*"
        touch "$prefix/.complete"
    fi
    printf '%s\n' "$prefix"
}

# Prints the directory with the source of the current Rust's standard library.
find_std_source() {
    local version prefix
    version=$(rustc -V | cut -d' ' -f2)
    prefix=$(rustc --print sysroot)
    if [ ! -d "$prefix/lib/rustlib/src" ] && [ ! -e "$AE_CACHE/rust-src-$version/.complete" ]; then
        rustup component add rust-src >/dev/null 2>&1 || true
    fi
    if [ ! -d "$prefix/lib/rustlib/src" ]; then
        prefix=$(install_conda_packages "rust-src-$version" --no-deps "rust-src=$version") || exit
    fi
    printf '%s\n' "$prefix/lib/rustlib/src/rust/library"
}

# Puts the oldest Rust first in PATH, with a standard library for the host and for aarch64 Linux.
use_oldest_rust() {
    local version prefix host arm_target=aarch64-unknown-linux-gnu
    version=$(get_oldest_rust_version)
    host=$(rustc --print host-tuple)
    if [ ! -e "$AE_CACHE/rust-$version/.complete" ] &&
        rustup toolchain install "$version" --no-self-update --profile minimal --target "$arm_target" \
            >/dev/null 2>&1; then
        prefix=$(rustup run "$version" rustc --print sysroot)
    else
        # --no-deps omits conda-forge's C toolchain, because the system's is sufficient.
        prefix=$(install_conda_packages "rust-$version" --no-deps \
            "rust=$version" "rust-std-$host=$version" "rust-std-$arm_target=$version") || exit
    fi
    export PATH="$prefix/bin:$PATH"
    [ "$(rustc -V | cut -d' ' -f2)" = "$version" ] || fail "expected Rust $version in $prefix"
}

# Makes `cargo NAME` run exactly VERSION, and installs it under the cache if necessary.
# Usage: use_cargo_command NAME VERSION
use_cargo_command() {
    local prefix="$AE_CACHE/cargo-$1-$2"
    # Cargo searches its own bin directory first, unless that directory is listed in PATH.
    export PATH="$prefix/bin:$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"
    [[ "$(cargo "$1" --version 2>/dev/null) " = "cargo-$1 $2"[[:space:]]* ]] ||
        cargo install --locked --root "$prefix" "cargo-$1@$2"
}

# Sets CARGO_TARGET_DIR to a directory under the cache, so that all clones share the built dependencies.
use_cached_target_dir() {
    export CARGO_TARGET_DIR="$AE_CACHE/target-$1" CARGO_INCREMENTAL=0
    mkdir -p "$CARGO_TARGET_DIR"
    # Cargo compares modification times, so it could reuse another clone's build of the workspace's crates.
    if [ "$(cat "$CARGO_TARGET_DIR/clone" 2>/dev/null)" != "$PWD" ]; then
        find "$CARGO_TARGET_DIR" -path '*/build/ae-*' -prune -exec rm -rf {} +
        printf '%s\n' "$PWD" >"$CARGO_TARGET_DIR/clone"
    fi
}

# Some build scripts compile C. When no object is linked, `true` can replace the compiler and the archiver.
disable_c_compiler() {
    export CC=true AR=true CRATE_CC_NO_DEFAULTS=1
}

# Every backend feature, for `cargo --features`. `--all-features` would need the C libraries of ae-bench's peers.
# shellcheck disable=SC2034
ALL_BACKEND_FEATURES=ae-core/epoll,ae-core/evport,ae-core/kqueue,ae-core/select,ae-core/uring
