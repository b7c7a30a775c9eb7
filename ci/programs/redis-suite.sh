# shellcheck shell=bash disable=SC2154 # ci/real-programs sets the variables.
# Runs Redis's test suite, and determines which failures are specific to libae.

BRIEF_FILES=(
    unit/{networking,protocol,pubsub,pubsubshard,functions,tracking,pause,limits,multi,querybuf}
    {unit,integration}/shutdown
)
QUICK_FILES=(
    integration/{replication-2,replication-3,replication-4,psync2-pingoff,aof,rdb,shutdown}
    integration/{redis-benchmark,redis-cli}
    unit/{networking,protocol,pubsub,pubsubshard,scripting,functions,tracking,pause,limits}
    unit/{expire,multi,wait,introspection,obuf-limits,querybuf,shutdown,type/list}
)
NETWORK_FILES=(
    integration/{replication,replication-2,replication-3,replication-4,replication-psync}
    integration/{replication-buffer,psync2,psync2-reg,psync2-pingoff,psync2-master-restart}
    unit/{networking,protocol,limits,scripting,functions,pubsub,pubsubshard}
)
# These tests write to two connections and assume that the server reads them in that order. select reports
# events in fd order, so they often fail on Redis's own ae_select.c too.
ARRIVAL_ORDER_TESTS=(
    "PUBLISH/SUBSCRIBE after UNSUBSCRIBE without arguments"
    "PUBLISH/PSUBSCRIBE after PUNSUBSCRIBE without arguments"
    "SPUBLISH/SSUBSCRIBE after UNSUBSCRIBE without arguments"
    "Busy script during async loading"
    "Diskless load swapdb (async_loading): new database is exposed after swapping"
)

# Redis's script creates the certificates, but would spend up to a minute generating DH parameters.
create_certificates() (
    cd "$1/redis" || exit
    mkdir -p tests/tls
    openssl genpkey -genparam -algorithm DH -pkeyopt group:ffdhe2048 -out tests/tls/redis.dh
    utils/gen-test-certs.sh >"$1/certificates.log" 2>&1 || fail "gen-test-certs.sh failed; see $1/certificates.log"
)

# Usage: run_tests DIRECTORY LOG RUNNER [FILE...]. Without a FILE, runs all of RUNNER's files.
run_tests() {
    local directory="$1" log="$2" runner="$3" options=(--durable --clients 8) file test
    shift 3
    for file in "$@"; do options+=(--single "$file"); done
    # Redis spins while it pauses its threads. With more threads than cores, some tests take hours.
    [ -z "$io_threads" ] || options+=(--config io-threads "$(($(nproc) < 4 ? 2 : 4))")
    if [ -n "$tls" ]; then
        create_certificates "$directory"
        options+=(--tls)
    fi
    # This test connects to the host's external address, if it has one.
    [ "$AE_NETWORK" = private ] || options+=(--skiptest "Protected mode works as expected")
    if [ "$backend" = select ]; then
        for test in "${ARRIVAL_ORDER_TESTS[@]}"; do options+=(--skiptest "$test"); done
    fi
    (cd "$directory/redis" && TERM=dumb "./$runner" "${options[@]}") >"$log" 2>&1 || true
    grep -q '^Execution time of different units' "$log" || {
        tail -n 40 "$log" >&2
        fail "the suite did not complete; see $log"
    }
    printf '%s passed and %s failed%s: %s\n' "$(grep -c '^\[ok\]' "$log")" \
        "$(list_failures "$log" | wc -l)" "${io_threads:+, with I/O threads}${tls:+, with TLS}" "$log"
}

# Prints "TEST in tests/FILE.tcl" for each failure in a log.
list_failures() {
    sed -n 's/^\*\*\* \[[a-zA-Z]*\]: //p' "$1" | sort -u
}

list_test_files() {
    sed -n 's|.* in tests/\(.*\)\.tcl$|\1|p' <<<"$1" | sort -u
}

# Passes if every test that fails also fails on stock Redis, or passes when its file runs alone.
run_suite() {
    local suite="$1" log="$subject/$1.log" runner=runtest files=() failed_tests file
    case "$suite" in
    brief) files=("${BRIEF_FILES[@]}") ;;
    quick) files=("${QUICK_FILES[@]}") ;;
    network) files=("${NETWORK_FILES[@]}") ;;
    modules) runner=runtest-moduleapi ;;
    esac
    run_tests "$subject" "$log" "$runner" "${files[@]}"
    failed_tests="$(list_failures "$log")"
    [ -n "$failed_tests" ] || return 0
    printf '%s\n' "$failed_tests"
    [ "$backend" != stock ] || return 0
    ! grep -qv ' in tests/.*\.tcl$' <<<"$failed_tests" || fail "a failure names no test file; see $log"

    log_step "The files with failures, on stock Redis"
    [ "$suite" != modules ] || make -C "$stock/redis/tests/modules" >"$stock/modules-build.log" 2>&1
    mapfile -t files < <(list_test_files "$failed_tests")
    run_tests "$stock" "$stock/$suite-failed.log" runtest "${files[@]}"
    failed_tests="$(comm -23 <(echo "$failed_tests") <(list_failures "$stock/$suite-failed.log"))"
    [ -n "$failed_tests" ] || { echo "each of them fails on stock Redis too" && return; }

    # Some of Redis's tests depend on timing, and fail on a busy machine with any event loop.
    printf 'failed on %s only:\n%s\n' "$backend" "$failed_tests"
    for file in $(list_test_files "$failed_tests"); do
        log_step "$file again, alone"
        log="$subject/$suite-again.log"
        run_tests "$subject" "$log" runtest "$file"
        ! comm -23 <(list_failures "$log") <(list_failures "$stock/$suite-failed.log") | grep . ||
            fail "$file fails again, and not on stock Redis; see $log"
    done
}
