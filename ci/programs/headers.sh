# shellcheck shell=bash disable=SC2154 # ci/real-programs sets the variables.
# Checks libae against the ae.h of third-party programs: the compatible ones, and Valkey's, which must not link.

check_third_party_headers() {
    local program libraries
    read -ra libraries < <(get_system_libraries "$subject/prefix")
    for program in redis wrk; do
        cc -O2 -Wall -Werror -I"$subject/$program/src" ci/programs/own-header.c \
            "$subject/prefix/lib/libae.a" "${libraries[@]}" -o "$scratch/own-header"
        printf "%s's ae.h: " "$program"
        "$scratch/own-header"
    done
}

# Valkey's server offloads its poll to other threads, through functions that libae does not export.
check_valkey_does_not_link() {
    local build_directory="$scratch/valkey" log="$scratch/valkey.log"
    cp -a "$(build_stock_valkey)" "$build_directory"
    cp "$subject/redis/src/ae.o" "$build_directory/src/ae.o"
    ! LC_ALL=C make -C "$build_directory" "${VALKEY_MAKE_ARGUMENTS[@]}" >"$log" 2>&1 ||
        fail "expected Valkey to fail to link with libae"
    printf 'Valkey does not link. Undefined symbols:\n'
    sed -n 's/.*undefined reference to .\(ae[A-Za-z]*\).$/    \1/p' "$log" | sort -u | grep . ||
        fail "Valkey's build failed without an undefined ae symbol: $(tail "$log")"
}
