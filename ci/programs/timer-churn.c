/* Prints the nanoseconds that it takes to create one of 10,000 timers and cancel it, in scattered
 * order. It links with libae or with Redis's ae.o. */

#include <ae.h>

#include "common.h"

/* STRIDE is coprime to TIMER_COUNT, so it visits every timer. */
enum { TIMER_COUNT = 10000, STRIDE = 6181, MIN_RUN_MS = 100 };

static int on_unexpected_timer(aeEventLoop *el, long long id, void *data) { return AE_NOMORE; }

int main(void) {
    static long long ids[TIMER_COUNT];
    aeEventLoop *el = aeCreateEventLoop(64);
    double start_ms = get_time_ms(), round_count = 0;
    for (; get_time_ms() - start_ms < MIN_RUN_MS; round_count++) {
        for (int i = 0; i < TIMER_COUNT; i++) {
            ids[i] =
                aeCreateTimeEvent(el, 10000 + i * STRIDE % 60000, on_unexpected_timer, NULL, NULL);
        }
        for (int i = 0; i < TIMER_COUNT; i++) {
            if (aeDeleteTimeEvent(el, ids[i * STRIDE % TIMER_COUNT]) != AE_OK) return 1;
        }
        /* Redis's ae.c frees deleted timers here. */
        if (aeProcessEvents(el, AE_TIME_EVENTS | AE_DONT_WAIT) != 0) return 1;
    }
    printf("%.1f\n", (get_time_ms() - start_ms) * 1e6 / round_count / TIMER_COUNT);
    aeDeleteEventLoop(el);
    return 0;
}
