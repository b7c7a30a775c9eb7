# shellcheck shell=bash
# Builds the programs of ci/real-programs.

PROGRAMS="$AE_CACHE/real-programs/$REDIS-$WRK"

# A string that identifies libae in an executable.
LIBAE_MARKER="the loop's wake-up fd"

contains_libae() {
    grep -qF "$LIBAE_MARKER" "$1"
}

# Usage: build_programs BACKEND. Builds Redis, wrk and this directory's C programs in $PROGRAMS/BACKEND.
build_programs() {
    local backend="$1" output_directory="$PROGRAMS/$1" name stock_directory link_arguments
    mkdir -p "$output_directory"
    for name in redis wrk; do
        stock_directory="$("build_stock_$name")"
        if [ ! -d "$output_directory/$name" ]; then
            rm -rf "$output_directory/partial"
            cp -a "$stock_directory" "$output_directory/partial"
            mv "$output_directory/partial" "$output_directory/$name"
        fi
    done

    if [ "$backend" = stock ]; then
        link_arguments=("$output_directory"/redis/src/{ae,anet,monotonic,redisassert,zmalloc}.o)
        [[ "$REDIS" == redis-7.0.* ]] || link_arguments+=("$output_directory/redis/src/strl.o")
    else
        log_step "Linking Redis and wrk with libae on $backend"
        ae-ffi/install "$output_directory/prefix" "$backend"
        ld -r -u aeMain "$output_directory/prefix/lib/libae.a" -o "$output_directory/libae.o"
        # The unmodified Makefiles consider ae.o up to date and link it. It is a linker script, so that it can
        # name both libae and the system libraries that libae needs.
        printf 'INPUT("%s" %s)\n' "$output_directory/libae.o" "$(get_system_libraries "$output_directory/prefix")" \
            >"$output_directory/redis/src/ae.o"
        cp "$output_directory/redis/src/ae.o" "$output_directory/wrk/obj/ae.o"
        { make -C "$output_directory/redis" -j "$(nproc)" &&
            make -C "$output_directory/wrk" "${WRK_MAKE_ARGUMENTS[@]}"; } \
            >"$output_directory/link.log" 2>&1 || fail "linking failed; see $output_directory/link.log"
        for name in redis/src/redis-{server,benchmark,cli} wrk/wrk; do
            contains_libae "$output_directory/$name" || fail "$name was not linked with libae"
        done
        # The other programs link the shared library through its pkg-config file.
        # shellcheck disable=SC2162 # pkg-config escapes spaces with backslashes.
        read -a link_arguments \
            < <(PKG_CONFIG_PATH="$output_directory/prefix/lib/pkgconfig" pkg-config --cflags --libs ae)
        link_arguments+=("-Wl,-rpath,$output_directory/prefix/lib")
    fi
    for name in hiredis-client http-server timer-churn; do
        cc -O2 -Wall -Werror "ci/programs/$name.c" "${link_arguments[@]}" -Iae-ffi/include -lhiredis \
            -o "$output_directory/$name"
    done
}
