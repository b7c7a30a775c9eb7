/* Creates TIMERS long-lived timers, then eight times as many short-lived ones, and deletes the
 * long-lived ones in scattered order. Then it creates TIMERS more, and frees the loop.
 * Prints the maximum duration of a creation, a deletion and an iteration, and the time to free the
 * loop, in milliseconds.
 * Usage: timer-pauses TIMERS */

#include <ae.h>

#include "common.h"

/* STRIDE is prime, so it visits every timer. */
enum { STRIDE = 618031, CALLS_PER_ITERATION = 1000, HOUR_MS = 3600000 };

static aeEventLoop *loop;
static double max_creation_ms, max_deletion_ms, max_iteration_ms;

static int on_unexpected_timer(aeEventLoop *el, long long id, void *data) {
    check_condition(0, "a timer fired early");
    return AE_NOMORE;
}

static int on_due_timer(aeEventLoop *el, long long id, void *data) { return AE_NOMORE; }

/* An iteration that may sleep must find the earliest deadline. A due timer prevents the sleep. */
static void run_iteration_periodically(void) {
    static long call_count;
    if (++call_count % CALLS_PER_ITERATION != 0) return;
    double start_ms = get_time_ms();
    check_condition(aeCreateTimeEvent(loop, 0, on_due_timer, NULL, NULL) != AE_ERR,
                    "aeCreateTimeEvent failed");
    start_ms = update_max_duration(&max_creation_ms, start_ms);
    check_condition(aeProcessEvents(loop, AE_ALL_EVENTS) == 1, "expected 1 handled event");
    update_max_duration(&max_iteration_ms, start_ms);
}

static long long create_timer(long long milliseconds) {
    double start_ms = get_time_ms();
    long long id = aeCreateTimeEvent(loop, milliseconds, on_unexpected_timer, NULL, NULL);
    update_max_duration(&max_creation_ms, start_ms);
    check_condition(id != AE_ERR, "aeCreateTimeEvent failed");
    run_iteration_periodically();
    return id;
}

static void delete_timer(long long id) {
    double start_ms = get_time_ms();
    check_condition(aeDeleteTimeEvent(loop, id) == AE_OK, "aeDeleteTimeEvent failed");
    update_max_duration(&max_deletion_ms, start_ms);
    run_iteration_periodically();
}

int main(int argc, char **argv) {
    check_condition(argc == 2, "usage: timer-pauses TIMERS");
    long long timer_count = atoll(argv[1]);
    long long *ids = calloc(timer_count, sizeof *ids);
    check_condition(ids && timer_count % STRIDE != 0,
                    "TIMERS is too large, or a multiple of 618031");
    loop = aeCreateEventLoop(64);
    for (long long i = 0; i < timer_count; i++) {
        ids[i] = create_timer(HOUR_MS + i * STRIDE % HOUR_MS);
    }
    for (long long i = 0; i < 8 * timer_count; i++) delete_timer(create_timer(HOUR_MS / 2));
    for (long long i = 0; i < timer_count; i++) delete_timer(ids[i * STRIDE % timer_count]);
    for (long long i = 0; i < timer_count; i++) create_timer(HOUR_MS);
    double start_ms = get_time_ms();
    aeDeleteEventLoop(loop);
    printf("%.2f %.2f %.2f %.2f\n", max_creation_ms, max_deletion_ms, max_iteration_ms,
           get_time_ms() - start_ms);
    free(ids);
    return 0;
}
