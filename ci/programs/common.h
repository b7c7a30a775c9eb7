/* Functions for the C programs in this directory. */

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static inline void check_condition(int condition, const char *error_message) {
    if (!condition) {
        fprintf(stderr, "error: %s\n", error_message);
        exit(1);
    }
}

static inline double get_time_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

/* Raises `*max_ms` to the time elapsed since `start_ms`, and returns the current time. */
static inline double update_max_duration(double *max_ms, double start_ms) {
    double now_ms = get_time_ms();
    if (now_ms - start_ms > *max_ms) *max_ms = now_ms - start_ms;
    return now_ms;
}
