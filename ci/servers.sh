# shellcheck shell=bash
# Functions for the scripts that start servers. At exit, background jobs are killed and $scratch is removed.

scratch=$(mktemp -d)
clean_up() {
    local running_pids
    mapfile -t running_pids < <(jobs -pr)
    [ "${#running_pids[@]}" = 0 ] || kill "${running_pids[@]}" 2>/dev/null || true
    wait
    rm -rf "$scratch"
}
trap clean_up EXIT

# shellcheck disable=SC2034 # Used by the scripts that source this file.
EXAMPLES=${CARGO_TARGET_DIR:-target}/release/examples

# Runs a command until it succeeds, for up to 30 seconds.
wait_until() {
    for _ in {1..600}; do
        "$@" && return
        sleep 0.05
    done
    fail "timed out after 30 s waiting for: $*"
}

# Runs a command that prints its listen address, with its output in $scratch/server.out. Sets $pid and $port.
start_server() {
    : >"$scratch/server.out"
    "$@" >"$scratch/server.out" 2>&1 &
    pid=$!
    wait_until grep -q '^listening on' "$scratch/server.out"
    # shellcheck disable=SC2034
    port=$(sed -n 's/^listening on .*://p' "$scratch/server.out")
}

stop_server() {
    kill "$pid"
    wait "$pid" || fail "the server did not shut down cleanly: $(cat "$scratch/server.out")"
}

# For a server that cannot bind to port 0.
find_free_port() {
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

# Writes cert.pem and key.pem, for localhost, to $scratch.
create_certificate() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=localhost \
        -addext subjectAltName=DNS:localhost -keyout "$scratch/key.pem" -out "$scratch/cert.pem" \
        2>"$scratch/errors" || fail "$(cat "$scratch/errors")"
}

count_fds() {
    find "/proc/$pid/fd" -mindepth 1 | wc -l
}

has_at_most_fds() {
    [ "$(count_fds)" -le "$1" ]
}

# Usage: run_ignored_test DESCRIPTION TEST CARGO_OPTION... Runs one test that is marked #[ignore].
run_ignored_test() {
    log_step "$1"
    cargo test -q "${@:3}" -- --ignored --nocapture --exact "$2" | tee "$scratch/test"
    grep -q ' 1 passed' "$scratch/test" || fail "the test $2 did not run"
}
