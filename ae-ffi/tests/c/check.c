/* Usage: PROGRAM [--except] [CASE...]. With no argument it runs every case. */

#include "check.h"

#include <time.h>

enum { MAX_CASES = 256, TIMEOUT_SECONDS = 120, SKIPPED_STATUS = 77 };

aeEventLoop *loop;
char event_log[256];

static struct {
    const char *name;
    void (*body)(void);
} cases[MAX_CASES];
static int case_count, case_index;

void register_case(const char *name, void (*body)(void)) {
    CHECK(case_count < MAX_CASES);
    cases[case_count].name = name;
    cases[case_count++].body = body;
}

void fail_case(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: check failed: %s (errno %d, event_log \"%s\")\n", file, line, condition,
            errno, event_log);
    _exit(1);
}

void skip_case(const char *reason) {
    fprintf(stderr, "skipped %s: %s\n", cases[case_index].name, reason);
    _exit(SKIPPED_STATUS);
}

void skip_case_for_fd_limit(void) {
    const char *no_skip = getenv("AE_TEST_NO_SKIP");
    int may_skip_for_fd_limit = !no_skip || strcmp(no_skip, "1") != 0;
    CHECK(may_skip_for_fd_limit);
    skip_case("the fd limit is too low");
}

void log_event(const char *text) {
    CHECK(strlen(event_log) + strlen(text) < sizeof event_log);
    strcat(event_log, text);
}

SocketPair create_idle_pair(void) {
    int fds[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, fds) == 0);
    CHECK(fcntl(fds[0], F_SETFL, O_NONBLOCK) == 0 && fcntl(fds[1], F_SETFL, O_NONBLOCK) == 0);
    return (SocketPair){fds[0], fds[1]};
}

SocketPair create_readable_pair(void) {
    SocketPair pair = create_idle_pair();
    send_byte(pair.peer);
    return pair;
}

void send_byte(int fd) { CHECK(write(fd, "x", 1) == 1); }

void read_byte(int fd) { CHECK(read(fd, &(char){0}, 1) == 1); }

void watch_fd(int fd, int mask, aeFileProc *proc, void *data) {
    CHECK(aeCreateFileEvent(loop, fd, mask, proc, data) == AE_OK);
}

void unwatch_and_close(int fd) {
    aeDeleteFileEvent(loop, fd, BOTH);
    CHECK(close(fd) == 0);
}

long long create_timer(long long milliseconds, aeTimeProc *proc, void *data) {
    long long id = aeCreateTimeEvent(loop, milliseconds, proc, data, NULL);
    CHECK(id >= 0);
    return id;
}

int run_iteration(void) { return aeProcessEvents(loop, AE_ALL_EVENTS | HOOKS); }

int poll_once(void) { return aeProcessEvents(loop, AE_ALL_EVENTS | HOOKS | AE_DONT_WAIT); }

void check_loop_sleeps(void) {
    CHECK_LOG("");
    create_timer(10, log_time_event, "slept");
    CHECK(run_iteration() == 1);
    CHECK_LOG("slept");
}

FILE_PROC(log_file_event) { log_event(data); }

TIME_PROC(log_time_event) {
    log_event(data);
    return AE_NOMORE;
}

void log_finalizer(aeEventLoop *el, void *data) { log_event(data); }

FILE_PROC(log_mask) { log_event((char[]){(char)('0' + mask), '\0'}); }

FILE_PROC(count_file_event) { ++*(int *)data; }

TIME_PROC(stop_loop) {
    aeStop(el);
    return AE_NOMORE;
}

double get_time_ms(void) {
    struct timespec time;
#ifdef __APPLE__
    CHECK(clock_gettime(CLOCK_UPTIME_RAW, &time) == 0);
#else
    CHECK(clock_gettime(CLOCK_MONOTONIC, &time) == 0);
#endif
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

void sleep_ms(int milliseconds) {
    struct timespec remaining = {0, milliseconds * 1000000L};
    while (nanosleep(&remaining, &remaining) != 0) CHECK(errno == EINTR);
}

int is_backend(const char *name) { return strcmp(aeGetApiName(), name) == 0; }

void set_signal_handler(int signal_number, void (*handler)(int)) {
    CHECK(sigaction(signal_number, &(struct sigaction){.sa_handler = handler}, NULL) == 0);
}

pid_t start_signal_sender(int signal_number, int interval_ms) {
    pid_t parent = getpid();
    pid_t sender = fork();
    CHECK(sender >= 0);
    if (sender > 0) return sender;
    while (getppid() == parent && kill(parent, signal_number) == 0) sleep_ms(interval_ms);
    _exit(0);
}

pthread_t start_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, argument) == 0);
    return thread;
}

void join_thread(pthread_t thread) { CHECK(pthread_join(thread, NULL) == 0); }

/* Returns the child's exit status, or 128 plus the signal that terminated it. */
static int fork_and_wait(void (*body)(void), void (*exit_process)(int)) {
    int status;
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        alarm(TIMEOUT_SECONDS);
        body();
        exit_process(0);
    }
    while (waitpid(child, &status, 0) != child) CHECK(errno == EINTR);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void run_in_child(void (*body)(void)) { CHECK(fork_and_wait(body, _exit) == 0); }

static void run_current_case(void) {
    loop = aeCreateEventLoop(SET_SIZE);
    if (!loop && is_backend("uring") && (errno == EPERM || errno == ENOSYS)) {
        skip_case("io_uring is unavailable");
    }
    CHECK(loop != NULL);
    cases[case_index].body();
    aeDeleteEventLoop(loop);
    loop = NULL;
}

int main(int argc, char **argv) {
    int passed_count = 0, skipped_count = 0, failed_count = 0;
    int should_run_unnamed = argc == 1 || strcmp(argv[1], "--except") == 0;
    struct rlimit fd_limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &fd_limit) == 0);
    fd_limit.rlim_cur = fd_limit.rlim_max < SET_SIZE ? fd_limit.rlim_max : SET_SIZE;
    CHECK(setrlimit(RLIMIT_NOFILE, &fd_limit) == 0);

    for (case_index = 0; case_index < case_count; case_index++) {
        int is_named = 0;
        for (int i = 1; i < argc; i++) is_named |= strcmp(argv[i], cases[case_index].name) == 0;
        if (is_named == should_run_unnamed) continue;

        int status = fork_and_wait(run_current_case, exit);
        if (status == 0) {
            passed_count++;
        } else if (status == SKIPPED_STATUS) {
            skipped_count++;
        } else {
            failed_count++;
            fprintf(stderr, "%s: status %d\n", cases[case_index].name, status);
        }
    }

    fprintf(stderr, "%s: %d passed, %d skipped, %d failed\n", aeGetApiName(), passed_count,
            skipped_count, failed_count);
    return failed_count > 0 || passed_count + skipped_count == 0;
}
