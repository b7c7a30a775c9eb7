/* Timers and their finalizers. */

#include "check.h"

static void log_before_sleep(aeEventLoop *el) { log_event("<"); }

static void log_after_sleep(aeEventLoop *el) { log_event(">"); }

static void enable_sleep_logging(void) {
    aeSetBeforeSleepProc(loop, log_before_sleep);
    aeSetAfterSleepProc(loop, log_after_sleep);
}

CASE(finalizer_runs_before_the_next_sleep) {
    aeCreateTimeEvent(loop, 0, log_time_event, "t", log_finalizer);
    CHECK(run_iteration() == 1);
    CHECK_LOG("tt");
    enable_sleep_logging();
    aeDeleteTimeEvent(loop, aeCreateTimeEvent(loop, HOUR_MS, log_time_event, "f", log_finalizer));
    CHECK_LOG("");
    CHECK(poll_once() == 0);
    CHECK_LOG("<f>");
}

CASE(single_timer_needs_a_single_sleep) {
    enable_sleep_logging();
    double start_ms = get_time_ms();
    create_timer(15, stop_loop, NULL);
    aeMain(loop);
    CHECK(get_time_ms() - start_ms >= 15);
    CHECK_LOG("<>");
}

static TIME_PROC(sleep_then_arm_timer) {
    sleep_ms(20);
    *(double *)data = get_time_ms();
    create_timer(10, stop_loop, NULL);
    return AE_NOMORE;
}

CASE(timer_armed_after_a_slow_callback_is_not_early) {
    double armed_at_ms;
    create_timer(0, sleep_then_arm_timer, &armed_at_ms);
    aeMain(loop);
    CHECK(get_time_ms() - armed_at_ms >= 10);
}

static TIME_PROC(return_data) {
    log_event("r");
    return *(int *)data;
}

CASE(extreme_delays_saturate) {
    const long long huge_delays[] = {LLONG_MAX, LLONG_MAX / 1000 + 1, 1LL << 32, INT_MAX + 1LL};
    for (int i = 0; i < 4; i++) create_timer(huge_delays[i], log_time_event, "early");
    create_timer(LLONG_MIN, return_data, &(int){INT_MAX});
    CHECK(run_iteration() == 1);
    CHECK_LOG("r");
    check_loop_sleeps();
}

static void ignore_signal(int signal_number) {}

CASE(signals_do_not_move_a_deadline) {
    /* If each signal restarted the timeout, it would never expire. */
    set_signal_handler(SIGUSR1, ignore_signal);
    pid_t sender = start_signal_sender(SIGUSR1, 1);
    double start_ms = get_time_ms();
    create_timer(100, stop_loop, NULL);
    aeMain(loop);
    CHECK(get_time_ms() - start_ms >= 100);
    CHECK_FAILS(aeWait(create_idle_pair().local, AE_READABLE, -1), EINTR);
    CHECK(kill(sender, SIGKILL) == 0);
}

CASE(timer_rearmed_with_zero_delay_runs_once_per_iteration) {
    enable_sleep_logging();
    create_timer(0, return_data, &(int){0});
    create_timer(0, return_data, &(int){-2});
    CHECK(run_iteration() == 2 && run_iteration() == 2);
    CHECK_LOG("<>rr<>rr");
}

static TIME_PROC(create_nested_timer) {
    create_timer(0, log_time_event, "new");
    return AE_NOMORE;
}

CASE(timer_created_in_an_iteration_runs_in_the_next) {
    create_timer(0, create_nested_timer, NULL);
    CHECK(run_iteration() == 1);
    CHECK_LOG("");
    CHECK(run_iteration() == 1);
    CHECK_LOG("new");
}

static TIME_PROC(cancel_timer) {
    CHECK(aeDeleteTimeEvent(loop, *(long long *)data) == AE_OK);
    return AE_NOMORE;
}

CASE(due_timers_run_in_order_unless_cancelled) {
    long long cancelled_id;
    create_timer(0, log_time_event, "first ");
    double start_ms = get_time_ms();
    create_timer(200, log_time_event, "c");
    create_timer(0, log_time_event, "a");
    create_timer(0, cancel_timer, &cancelled_id);
    create_timer(0, log_time_event, "b");
    cancelled_id = create_timer(0, log_time_event, "cancelled");
    if (get_time_ms() - start_ms >= 200) skip_case("creating the timers took 200 ms or more");
    sleep_ms(200);
    CHECK(run_iteration() == 5);
    CHECK_LOG("first abc");
}

static long get_peak_rss_kib(void) {
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
#ifdef __APPLE__
    return usage.ru_maxrss / 1024;
#else
    return usage.ru_maxrss;
#endif
}

CASE(million_cancellations_do_not_grow_memory) {
    long long oldest_id = create_timer(HOUR_MS, log_time_event, "");
    long initial_rss_kib = 0;
    for (int i = 0; i < 1000000; i++) {
        if (i == 10000) initial_rss_kib = get_peak_rss_kib();
        CHECK(aeDeleteTimeEvent(loop, create_timer(HOUR_MS, log_time_event, "")) == AE_OK);
    }
    /* Less than four bytes per timer. */
    CHECK(get_peak_rss_kib() - initial_rss_kib < 3800);
    CHECK(aeDeleteTimeEvent(loop, oldest_id) == AE_OK);
}

static TIME_PROC(delete_self) {
    CHECK(aeDeleteTimeEvent(loop, id) == AE_OK);
    CHECK_FAILS(aeDeleteTimeEvent(loop, id), ENOENT);
    CHECK(poll_once() == 0);
    log_event("handler ");
    return 0;
}

static void create_timer_in_finalizer(aeEventLoop *el, void *data) {
    log_event("finalizer ");
    create_timer(0, log_time_event, "next");
}

CASE(timer_that_deletes_itself_is_not_rearmed) {
    aeCreateTimeEvent(loop, 0, delete_self, NULL, create_timer_in_finalizer);
    CHECK(run_iteration() == 1 && run_iteration() == 1);
    CHECK_LOG("handler finalizer next");
    check_loop_sleeps();
}

CASE(time_events_flag_alone_ignores_a_ready_fd) {
    watch_fd(create_readable_pair().local, AE_READABLE, log_file_event, "file");
    create_timer(10, log_time_event, "t");
    CHECK(aeProcessEvents(loop, AE_TIME_EVENTS) == 1);
    CHECK_LOG("t");
}

static TIME_PROC(decrement_count) {
    --*(int *)data;
    return AE_NOMORE;
}

/* Creates 200 timers spread over 40 ms, and returns the number of iterations that run them. */
static int count_iterations_for_timers(void) {
    int pending_count = 200, iteration_count = 0;
    for (int index = 0; index < 200; index++) {
        create_timer(20 + index / 5, decrement_count, &pending_count);
    }
    while (pending_count > 0) iteration_count += aeProcessEvents(loop, AE_ALL_EVENTS) > 0;
    return iteration_count;
}

CASE(timers_within_the_slack_share_a_wake_up) {
    CHECK(aeSetTimerSlack(loop, -1) == AE_ERR && errno == EINVAL);
    double start_ms = get_time_ms();
    int iteration_count = count_iterations_for_timers();
    CHECK(iteration_count <= get_time_ms() - start_ms - 18);

    /* Each iteration but the last spans a full slack interval, however slow the machine is. */
    CHECK(aeSetTimerSlack(loop, 1000000) == AE_OK);
    start_ms = get_time_ms();
    iteration_count = count_iterations_for_timers();
    CHECK(iteration_count <= (get_time_ms() - start_ms) / 1000 + 1);
}
