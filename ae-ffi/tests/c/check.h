/* A small test harness. Each case runs in a separate process, with a new loop in `loop`. */

#ifndef CHECK_H
#define CHECK_H

#include <ae.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define BOTH (AE_READABLE | AE_WRITABLE)
#define HOOKS (AE_CALL_BEFORE_SLEEP | AE_CALL_AFTER_SLEEP)
#define SET_SIZE 8192
#define HOUR_MS 3600000

#define CHECK(condition) ((condition) ? (void)0 : fail_case(__FILE__, __LINE__, #condition))
#define CHECK_FAILS(call, error) (errno = 0, CHECK((call) == AE_ERR && errno == (error)))
/* Checks that `event_log` equals `expected`, and clears it. */
#define CHECK_LOG(expected) (CHECK(strcmp(event_log, (expected)) == 0), event_log[0] = '\0')

#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void register_##name(void) { register_case(#name, name); } \
    static void name(void)

#define FILE_PROC(name) void name(aeEventLoop *el, int fd, void *data, int mask)
#define TIME_PROC(name) int name(aeEventLoop *el, long long id, void *data)

/* Global, as in the programs that use ae. The harness deletes it unless a case sets it to NULL. */
extern aeEventLoop *loop;
extern char event_log[256];

void register_case(const char *name, void (*body)(void));
_Noreturn void fail_case(const char *file, int line, const char *condition);
/* Exits a case that this system cannot run. */
_Noreturn void skip_case(const char *reason);
/* Skips a case that needs a higher fd limit, or fails it if AE_TEST_NO_SKIP is 1. */
_Noreturn void skip_case_for_fd_limit(void);
/* Appends `text` to `event_log`. */
void log_event(const char *text);

/* Two connected, non-blocking sockets. */
typedef struct {
    int local, peer;
} SocketPair;
SocketPair create_idle_pair(void);
/* Returns a pair with one byte to read from `local`. */
SocketPair create_readable_pair(void);
void send_byte(int fd);
void read_byte(int fd);

void watch_fd(int fd, int mask, aeFileProc *proc, void *data);
void unwatch_and_close(int fd);
long long create_timer(long long milliseconds, aeTimeProc *proc, void *data);
/* Both run one iteration with hooks. `run_iteration` may sleep, and `poll_once` does not. */
int run_iteration(void);
int poll_once(void);
/* Checks that the next iteration sleeps until a timer expires, and handles nothing else. */
void check_loop_sleeps(void);

/* These log `data`, which is a string. */
FILE_PROC(log_file_event);
TIME_PROC(log_time_event);
void log_finalizer(aeEventLoop *el, void *data);
/* Logs `mask` as a digit. */
FILE_PROC(log_mask);
/* Increments the int at `data`. */
FILE_PROC(count_file_event);
TIME_PROC(stop_loop);

double get_time_ms(void);
void sleep_ms(int milliseconds);
int is_backend(const char *name);
void set_signal_handler(int signal_number, void (*handler)(int));
/* Forks a child that signals this process every `interval_ms`, until either process exits. */
pid_t start_signal_sender(int signal_number, int interval_ms);
pthread_t start_thread(void *(*body)(void *), void *argument);
void join_thread(pthread_t thread);
/* Runs `body` in a forked child, which must succeed. */
void run_in_child(void (*body)(void));

#endif
