# shellcheck shell=bash disable=SC2154 # ci/real-programs sets the variables.
# Starts servers on the loopback interface, runs clients against them, and compares libae with the stock ae.c.

MIN_THROUGHPUT_RATIO=0.98
MIN_TIMER_SPEEDUP=50

server_pids=()

stop_servers() {
    local pid
    for pid in "${server_pids[@]}"; do
        kill "$pid" 2>/dev/null || true
        wait "$pid" || true
    done
    server_pids=()
}

wait_until() {
    for _ in $(seq 200); do
        if "$@" 2>/dev/null; then return; fi
        sleep 0.05
    done
    fail "timed out after 10 s waiting for: $*"
}

# Usage: start_redis DIRECTORY [COMMAND_PREFIX...], with a prefix such as `taskset -c 0`. Sets $port.
start_redis() {
    local directory="$1" log
    shift
    port=$((22000 + RANDOM % 8000))
    while [ -n "$(ss -Htan "sport = :$port")" ]; do port=$((port + 1)); done
    log="$scratch/redis-$port.log"
    "$@" "$directory/redis/src/redis-server" --bind 127.0.0.1 --port "$port" --save '' --dir "$scratch" \
        ${io_threads:+--io-threads 4} >"$log" &
    server_pids+=($!)
    wait_until grep -q 'Ready to accept' "$log"
}

# Usage: get_info_field PORT FIELD
get_info_field() {
    "$subject/redis/src/redis-cli" -p "$1" info | tr -d '\r' | sed -n "s/^$2://p"
}

check_linked_backend() {
    local api expected="${backend/stock/epoll}"
    start_redis "$subject"
    api="$(get_info_field "$port" multiplexing_api)"
    [ "$api" = "$expected" ] || fail "expected multiplexing_api $expected, got '$api'"
    if contains_libae "/proc/${server_pids[-1]}/exe"; then
        [ "$backend" != stock ] || fail "stock Redis contains libae"
    else
        [ "$backend" = stock ] || fail "the running Redis does not contain libae"
    fi
    [ -z "$io_threads" ] || [ "$(get_info_field "$port" io_threads_active)" = 1 ] ||
        fail "expected io_threads_active to be 1"
    echo "multiplexing_api:$api"
    stop_servers
}

# Usage: run_client PATTERN COMMAND... The client must succeed, print a line that matches PATTERN, and
# report no error.
run_client() {
    local pattern="$1" output
    shift
    echo "${*#"$subject"/}"
    output="$(timeout 300 "$@" 2>&1 | tr '\r' '\n')" || fail "$output"
    ! grep -iE 'error|non-2xx' <<<"$output" || fail "the client reports errors"
    grep -E "$pattern" <<<"$output" | sed 's/^ */    /' || fail "$output"
}

run_clients() {
    local benchmark="$subject/redis/src/redis-benchmark" options
    start_redis "$subject"
    run_client 'requests per second' "$benchmark" -p "$port" -q -t set,get -n 100000 --threads 2
    run_client 'requests per second' "$benchmark" -p "$port" -q -t set,get -n 5000 --threads 2 -k 0
    run_client 'replies checked' "$subject/hiredis-client" "$port"

    "$subject/http-server" >"$scratch/http-port" &
    server_pids+=($!)
    wait_until test -s "$scratch/http-port"
    for options in '-t8 -c8' '-t2 -c1000'; do
        # shellcheck disable=SC2086 # $options must split into two arguments.
        run_client '^Requests/sec: +[1-9]' "$subject/wrk/wrk" $options -d3s --timeout 10s \
            "http://127.0.0.1:$(cat "$scratch/http-port")/"
    done
    stop_servers
}

# Reads lines of "SUBJECT STOCK", and prints the medians of SUBJECT, of STOCK and of SUBJECT / STOCK.
compute_medians() {
    local pairs column
    pairs="$(awk '{ print $1, $2, $1 / $2 }')"
    for column in 1 2 3; do
        cut -d' ' -f"$column" <<<"$pairs" | sort -g |
            awk '{ value[NR] = $1 } END { printf "%s ", value[int((NR + 1) / 2)] }'
    done
    echo
}

# Usage: evaluate_condition AWK_EXPRESSION
evaluate_condition() {
    awk "BEGIN { exit !($1) }"
}

get_cpu_seconds() {
    get_info_field "$1" 'used_cpu_\(sys\|user\)' | awk '{ sum += $1 } END { printf "%.6f", sum }'
}

# Prints the requests per second of one run, and the server's CPU time per request in nanoseconds.
measure_redis() {
    local port="$1" core="$2" command="$3" request_count=100000 initial_cpu_seconds rate
    initial_cpu_seconds="$(get_cpu_seconds "$port")"
    rate="$(taskset -c "$core" "$stock/redis/src/redis-benchmark" -p "$port" -t "$command" -n "$request_count" --csv |
        tail -n 1 | cut -d'"' -f4)"
    awk "BEGIN { print $rate, ($(get_cpu_seconds "$port") - $initial_cpu_seconds) * 1e9 / $request_count }"
}

compare_throughput() {
    local cores command round side subject_value stock_value ratio is_too_slow=
    local -A ports results
    read -ra cores < <(taskset -cp $$ | sed 's/.*: //; s/[-,]/ /g')
    for side in subject stock; do
        start_redis "${!side}" taskset -c "${cores[0]}"
        ports[$side]="$port"
    done
    for command in set get; do
        for round in $(seq 21); do
            # Alternate the order, so that each server runs first in half of the rounds.
            for side in $([ $((round % 2)) = 0 ] && echo subject stock || echo stock subject); do
                results[$side]="$(measure_redis "${ports[$side]}" "${cores[-1]}" "$command")"
            done
            echo "${results[subject]} ${results[stock]}"
        done >"$scratch/rounds"
        read -r subject_value stock_value ratio < <(cut -d' ' -f1,3 "$scratch/rounds" | compute_medians)
        printf '%s: %.0f requests/s against %.0f on stock, ratio %.3f' \
            "$command" "$subject_value" "$stock_value" "$ratio"
        evaluate_condition "$ratio >= $MIN_THROUGHPUT_RATIO" || is_too_slow=yes
        read -r subject_value stock_value ratio < <(cut -d' ' -f2,4 "$scratch/rounds" | compute_medians)
        printf '; server CPU %.0f ns per request against %.0f, ratio %.3f\n' "$subject_value" "$stock_value" "$ratio"
    done
    stop_servers
    [ -z "$is_too_slow" ] || fail "throughput is below $MIN_THROUGHPUT_RATIO of stock"
}

compare_timers() {
    local subject_value stock_value ratio
    for _ in $(seq 9); do
        subject_value="$("$subject/timer-churn")"
        stock_value="$("$stock/timer-churn")"
        echo "$subject_value $stock_value"
    done >"$scratch/rounds"
    read -r subject_value stock_value ratio < <(compute_medians <"$scratch/rounds")
    awk "BEGIN { printf \"%s ns per timer against %s in ae.c: %.0fx as fast\n\", \
        $subject_value, $stock_value, 1 / $ratio }"
    evaluate_condition "1 / $ratio >= $MIN_TIMER_SPEEDUP" || fail "expected a speedup of at least ${MIN_TIMER_SPEEDUP}x"
}
