/* Measures lock fairness between a loop with a 10 ms timer and threads that call it continuously.
 * Usage: busy-threads THREADS idle|ready|reentrant
 *
 *   idle        no fd is ready, so the loop sleeps
 *   ready       100 fds are always ready
 *   reentrant   like ready, and each handler calls the loop too
 *
 * Prints three maxima in milliseconds: the timer's lateness, the interval between two dispatches of
 * an fd, and the duration of a thread's pair of calls. Then prints three rates per second: file
 * events, the calls of all threads, and the calls of the slowest thread. */

#include <ae.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common.h"

enum { FILE_COUNT = 100, MAX_THREADS = 256, PERIOD_MS = 10, RUN_MS = 2000 };

typedef struct {
    _Alignas(128) pthread_t thread;
    long call_count;
    double max_duration_ms;
} Worker;

static aeEventLoop *loop;
static atomic_int should_stop;
static pthread_barrier_t start_barrier;
static int should_call_in_handler, measured_fd;
static long event_count;
static double start_ms, deadline_ms, max_lateness_ms, last_dispatch_ms, max_dispatch_gap_ms;

static int on_unexpected_timer(aeEventLoop *el, long long id, void *data) { return AE_NOMORE; }

static void *call_continuously(void *argument) {
    Worker *worker = argument;
    pthread_barrier_wait(&start_barrier);
    for (double previous_ms = get_time_ms(); !should_stop; worker->call_count += 2) {
        long long id = aeCreateTimeEvent(loop, 3600000, on_unexpected_timer, NULL, NULL);
        check_condition(aeDeleteTimeEvent(loop, id) == AE_OK,
                        "creating or deleting a timer failed");
        previous_ms = update_max_duration(&worker->max_duration_ms, previous_ms);
    }
    return NULL;
}

static void on_file(aeEventLoop *el, int fd, void *data, int mask) {
    event_count++;
    if (should_call_in_handler) {
        check_condition(aeGetFileEvents(el, fd) == AE_READABLE, "expected the mask AE_READABLE");
    }
    if (fd == measured_fd) {
        last_dispatch_ms = update_max_duration(&max_dispatch_gap_ms, last_dispatch_ms);
    }
}

static int on_tick(aeEventLoop *el, long long id, void *data) {
    deadline_ms = update_max_duration(&max_lateness_ms, deadline_ms) + PERIOD_MS;
    if (deadline_ms > start_ms + RUN_MS) aeStop(el);
    return PERIOD_MS;
}

int main(int argc, char **argv) {
    static Worker workers[MAX_THREADS];
    check_condition(argc == 3, "usage: busy-threads THREADS idle|ready|reentrant");
    int thread_count = atoi(argv[1]);
    int is_idle = strcmp(argv[2], "idle") == 0;
    check_condition(thread_count >= 0 && thread_count <= MAX_THREADS,
                    "THREADS must be from 0 to 256");
    should_call_in_handler = strcmp(argv[2], "reentrant") == 0;

    loop = aeCreateEventLoop(1024);
    for (int i = 0; i < FILE_COUNT; i++) {
        int fds[2];
        check_condition(socketpair(AF_UNIX, SOCK_STREAM, 0, fds) == 0, "socketpair failed");
        check_condition(is_idle || write(fds[1], "x", 1) == 1, "write failed");
        measured_fd = fds[0];
        check_condition(aeCreateFileEvent(loop, measured_fd, AE_READABLE, on_file, NULL) == AE_OK,
                        "aeCreateFileEvent failed");
    }
    pthread_barrier_init(&start_barrier, NULL, thread_count + 1);
    for (int i = 0; i < thread_count; i++) {
        int status = pthread_create(&workers[i].thread, NULL, call_continuously, &workers[i]);
        check_condition(status == 0, "pthread_create failed");
    }

    start_ms = get_time_ms();
    last_dispatch_ms = start_ms;
    deadline_ms = start_ms + PERIOD_MS;
    aeCreateTimeEvent(loop, PERIOD_MS, on_tick, NULL, NULL);
    pthread_barrier_wait(&start_barrier);
    aeMain(loop);
    should_stop = 1;
    double seconds = (get_time_ms() - start_ms) / 1000;
    if (!is_idle) update_max_duration(&max_dispatch_gap_ms, last_dispatch_ms);

    double max_call_ms = 0;
    long call_count = 0, min_call_count = 0;
    for (int i = 0; i < thread_count; i++) {
        pthread_join(workers[i].thread, NULL);
        call_count += workers[i].call_count;
        if (i == 0 || workers[i].call_count < min_call_count) {
            min_call_count = workers[i].call_count;
        }
        if (workers[i].max_duration_ms > max_call_ms) {
            max_call_ms = workers[i].max_duration_ms;
        }
    }
    printf("%.1f %.1f %.1f %.0f %.0f %.0f\n", max_lateness_ms, max_dispatch_gap_ms, max_call_ms,
           event_count / seconds, call_count / seconds, min_call_count / seconds);
    aeDeleteEventLoop(loop);
    return 0;
}
