/* Other threads, signal handlers and forks. */

#define _GNU_SOURCE
#include "check.h"

static atomic_int has_started, has_finished;

static void wait_for_flag(atomic_int *flag) {
    while (!*flag) sleep_ms(1);
}

static void set_started_flag(aeEventLoop *el) { has_started = 1; }

static void *run_main(void *unused) {
    aeMain(loop);
    return NULL;
}

/* Returns once the loop is running on a new thread, and is most likely sleeping if it is idle. */
static pthread_t start_loop(void) {
    has_started = 0;
    aeSetBeforeSleepProc(loop, set_started_flag);
    pthread_t thread = start_thread(run_main, NULL);
    wait_for_flag(&has_started);
    sleep_ms(2);
    return thread;
}

static void stop_and_join(pthread_t thread) {
    aeStop(loop);
    join_thread(thread);
}

static FILE_PROC(unwatch_and_finish) {
    aeDeleteFileEvent(loop, fd, BOTH);
    has_finished = 1;
}

CASE(another_thread_adds_and_deletes_events_while_the_loop_sleeps) {
    SocketPair pair = create_idle_pair();
    watch_fd(pair.local, AE_READABLE, log_file_event, "stale");
    pthread_t thread = start_loop();
    unwatch_and_close(pair.local);
    CHECK(read(pair.peer, &(char){0}, 1) == 0);
    watch_fd(create_readable_pair().local, AE_READABLE, unwatch_and_finish, NULL);
    wait_for_flag(&has_finished);
    create_timer(1, stop_loop, NULL);
    join_thread(thread);
    CHECK_LOG("");
}

static TIME_PROC(decrement_and_stop_at_zero) {
    if (--*(int *)data == 0) aeStop(loop);
    return AE_NOMORE;
}

enum { CALLER_COUNT = 3, CALL_COUNT = 200 };

static void *call_repeatedly(void *pending_timer_count) {
    int fd = create_idle_pair().local;
    for (int i = 0; i < CALL_COUNT; i++) {
        watch_fd(fd, AE_READABLE, log_file_event, "never");
        CHECK(aeGetFileEvents(loop, fd) == AE_READABLE);
        aeDeleteFileEvent(loop, fd, AE_READABLE);
        CHECK(aeDeleteTimeEvent(loop, create_timer(HOUR_MS, log_time_event, "never")) == AE_OK);
        create_timer(0, decrement_and_stop_at_zero, pending_timer_count);
    }
    return NULL;
}

static void run_loop_with_callers(void) {
    int pending_timer_count = CALLER_COUNT * CALL_COUNT;
    pthread_t thread = start_loop();
    pthread_t callers[CALLER_COUNT];
    for (int i = 0; i < CALLER_COUNT; i++) {
        callers[i] = start_thread(call_repeatedly, &pending_timer_count);
    }
    for (int i = 0; i < CALLER_COUNT; i++) join_thread(callers[i]);
    join_thread(thread);
    CHECK(pending_timer_count == 0);
    CHECK_LOG("");
}

CASE(sleeping_loop_handles_every_call_from_other_threads) { run_loop_with_callers(); }

CASE(busy_loop_and_other_threads_do_not_starve_each_other) {
    int event_count = 0;
    watch_fd(create_readable_pair().local, AE_READABLE, count_file_event, &event_count);
    run_loop_with_callers();
    CHECK(event_count > 0);
}

static TIME_PROC(remove_hook) {
    aeSetBeforeSleepProc(loop, NULL);
    return AE_NOMORE;
}

CASE(loop_that_spins_without_callbacks_yields_the_lock) {
    aeSetDontWait(loop, 1);
    create_timer(0, remove_hook, NULL);
    pthread_t thread = start_loop();
    for (int i = 0; i < CALL_COUNT; i++) CHECK(aeGetSetSize(loop) == SET_SIZE);
    stop_and_join(thread);
}

static void sleep_in_nested_iteration(aeEventLoop *el) {
    if (atomic_exchange(&has_started, 1) == 0) aeProcessEvents(el, AE_ALL_EVENTS);
}

/* The nested iteration consumes the caller's wake-up, and the outer one is about to sleep with the
 * lock held. */
CASE(thread_that_woke_a_nested_iteration_acquires_the_lock) {
    aeSetBeforeSleepProc(loop, sleep_in_nested_iteration);
    for (int i = 0; i < 50; i++) {
        has_started = 0;
        pthread_t thread = start_thread(run_main, NULL);
        wait_for_flag(&has_started);
        sleep_ms(2);
        CHECK(aeGetSetSize(loop) == SET_SIZE);
        stop_and_join(thread);
    }
}

static TIME_PROC(block_until_finished) {
    has_started = 1;
    wait_for_flag(&has_finished);
    return AE_NOMORE;
}

/* A Redis module's thread does this while the main thread waits for Redis's global lock. */
CASE(another_thread_nests_an_iteration_in_a_blocked_callback) {
    create_timer(0, block_until_finished, NULL);
    pthread_t thread = start_thread(run_main, NULL);
    wait_for_flag(&has_started);
    watch_fd(create_readable_pair().local, AE_READABLE, unwatch_and_finish, NULL);
    CHECK(run_iteration() == 1);
    stop_and_join(thread);
}

static FILE_PROC(return_after_outer_callback) {
    unwatch_and_finish(el, fd, data, mask);
    create_timer(0, log_time_event, "outer");
    sleep_ms(30);
    log_event("inner ");
}

CASE(outer_iteration_waits_for_one_nested_by_another_thread) {
    create_timer(0, block_until_finished, NULL);
    pthread_t thread = start_thread(run_main, NULL);
    wait_for_flag(&has_started);
    watch_fd(create_readable_pair().local, AE_READABLE, return_after_outer_callback, NULL);
    CHECK(aeProcessEvents(loop, AE_FILE_EVENTS) == 1);
    create_timer(0, stop_loop, NULL);
    join_thread(thread);
    CHECK_LOG("inner outer");
}

static pthread_mutex_t application_mutex = PTHREAD_MUTEX_INITIALIZER;

static void log_under_mutex(const char *text) {
    has_started = 1;
    pthread_mutex_lock(&application_mutex);
    log_event(text);
    pthread_mutex_unlock(&application_mutex);
}

static FILE_PROC(lock_in_file_handler) { log_under_mutex("handler "); }

static TIME_PROC(lock_in_timer) {
    log_under_mutex("handler ");
    return 0;
}

/* Returns once a handler has started on a new thread. It blocks until `unblock_handler` is called.
 */
static pthread_t start_blocked_handler(void) {
    pthread_mutex_lock(&application_mutex);
    pthread_t thread = start_thread(run_main, NULL);
    wait_for_flag(&has_started);
    return thread;
}

static void unblock_handler(pthread_t thread) {
    log_event("deleted ");
    create_timer(5, stop_loop, NULL);
    pthread_mutex_unlock(&application_mutex);
    join_thread(thread);
}

/* A deletion that waited for the handler would deadlock here. */
CASE(deleted_files_receive_only_the_call_in_progress) {
    int fds[5];
    for (int i = 0; i < 5; i++) {
        fds[i] = create_readable_pair().local;
        watch_fd(fds[i], BOTH, lock_in_file_handler, NULL);
    }
    pthread_t thread = start_blocked_handler();
    for (int i = 0; i < 5; i++) aeDeleteFileEvent(loop, fds[i], BOTH);
    create_timer(0, log_time_event, "free");
    unblock_handler(thread);
    CHECK_LOG("deleted handler free");
}

CASE(finalizer_of_a_deleted_timer_runs_after_the_call_in_progress) {
    long long running_id = aeCreateTimeEvent(loop, 0, lock_in_timer, "free", log_finalizer);
    long long due_id = create_timer(0, lock_in_timer, NULL);
    pthread_t thread = start_blocked_handler();
    CHECK(aeDeleteTimeEvent(loop, running_id) == AE_OK && aeDeleteTimeEvent(loop, due_id) == AE_OK);
    CHECK(poll_once() == 0);
    unblock_handler(thread);
    CHECK_LOG("deleted handler free");
}

static void *run_and_delete(void *el) {
    aeMain(el);
    aeDeleteEventLoop(el);
    return NULL;
}

CASE(loop_can_be_deleted_before_stop_has_returned) {
    for (int i = 0; i < 50; i++) {
        aeEventLoop *el = aeCreateEventLoop(64);
        has_started = 0;
        aeSetBeforeSleepProc(el, set_started_flag);
        pthread_t thread = start_thread(run_and_delete, el);
        wait_for_flag(&has_started);
        aeStop(el);
        join_thread(thread);
    }
}

CASE(another_thread_deletes_a_sleeping_loop) {
    pthread_t thread = start_loop();
    aeDeleteEventLoop(loop);
    join_thread(thread);
    loop = NULL;
}

static void stop_in_handler(int signal_number) { aeStop(loop); }

CASE(signal_handler_stops_the_loop) {
    set_signal_handler(SIGUSR1, stop_in_handler);
    pthread_t thread = start_loop();
    CHECK(pthread_kill(thread, SIGUSR1) == 0);
    join_thread(thread);
}

static void call_and_fork_in_handler(int signal_number) {
    int saved_errno = errno;
    if (aeGetSetSize(loop) == AE_ERR && errno == EDEADLK) {
        pid_t child = fork();
        if (child == 0) {
            execl("/bin/sh", "sh", "-c", ":", (char *)NULL);
            _exit(1);
        }
        has_finished = child > 0 && waitpid(child, NULL, 0) == child;
    }
    errno = saved_errno;
}

CASE(signal_handler_that_interrupts_the_loop_does_not_deadlock) {
    set_signal_handler(SIGUSR1, call_and_fork_in_handler);
    pthread_t thread = start_loop();
    for (; !has_finished; sleep_ms(20)) CHECK(pthread_kill(thread, SIGUSR1) == 0);
    stop_and_join(thread);
}

#ifdef RUSAGE_THREAD
static void hold_lock_in_handler(int signal_number) {
    int saved_errno = errno;
    if (!has_finished && aeGetSetSize(loop) == AE_ERR && errno == EDEADLK) {
        has_finished = 1;
        sleep_ms(300);
    }
    errno = saved_errno;
}

CASE(thread_blocks_without_polling_until_the_lock_is_released) {
    struct rusage usage_before, usage_after;
    set_signal_handler(SIGUSR1, hold_lock_in_handler);
    pthread_t thread = start_loop();
    for (; !has_finished; sleep_ms(20)) CHECK(pthread_kill(thread, SIGUSR1) == 0);
    CHECK(getrusage(RUSAGE_THREAD, &usage_before) == 0);
    CHECK(aeGetSetSize(loop) == SET_SIZE);
    CHECK(getrusage(RUSAGE_THREAD, &usage_after) == 0);
    /* Polling with short sleeps would cause thousands of context switches. */
    CHECK(usage_after.ru_nvcsw - usage_before.ru_nvcsw < 50);
    stop_and_join(thread);
}
#endif

static void call_and_stop_in_handler(int signal_number) {
    int saved_errno = errno;
    if (aeGetSetSize(loop) == AE_ERR && errno == EDEADLK) aeStop(loop);
    errno = saved_errno;
}

CASE(signal_handler_interrupts_the_only_thread) {
    set_signal_handler(SIGUSR1, call_and_stop_in_handler);
    pid_t sender = start_signal_sender(SIGUSR1, 20);
    aeMain(loop);
    signal(SIGUSR1, SIG_IGN);
    CHECK(kill(sender, SIGKILL) == 0);
}

static SocketPair inherited_pair;

static void delete_in_child(void) {
    unwatch_and_close(inherited_pair.local);
    aeDeleteEventLoop(loop);
}

static void run_loop_in_child(void) {
    /* A thread that waited for the loop before the fork may have left a wake-up pending. */
    CHECK(poll_once() == 0);
    check_loop_sleeps();
    watch_fd(inherited_pair.local, AE_WRITABLE, log_mask, NULL);
    CHECK(run_iteration() == 1);
    CHECK_LOG("2");
    delete_in_child();
}

CASE(child_using_its_loop_does_not_affect_the_parent) {
    inherited_pair = create_idle_pair();
    watch_fd(inherited_pair.local, AE_READABLE, log_mask, NULL);
    CHECK(poll_once() == 0);
    run_in_child(delete_in_child);
    run_in_child(run_loop_in_child);
    check_loop_sleeps();
    send_byte(inherited_pair.peer);
    CHECK(run_iteration() == 1);
    CHECK_LOG("1");
}

static void *call_until_finished(void *unused) {
    while (!has_finished) {
        CHECK(aeDeleteTimeEvent(loop, create_timer(HOUR_MS, log_time_event, "never")) == AE_OK);
    }
    return NULL;
}

static TIME_PROC(fork_in_callback) {
    run_in_child(run_loop_in_child);
    return --*(int *)data > 0 ? 0 : stop_loop(el, id, data);
}

CASE(callback_forks_while_other_threads_call) {
    inherited_pair = create_idle_pair();
    pthread_t callers[] = {start_thread(call_until_finished, 0),
                           start_thread(call_until_finished, 0)};
    create_timer(0, fork_in_callback, &(int){10});
    aeMain(loop);
    has_finished = 1;
    join_thread(callers[0]);
    join_thread(callers[1]);
}

CASE(thread_forks_while_the_loop_sleeps_on_another) {
    inherited_pair = create_idle_pair();
    pthread_t thread = start_loop();
    run_in_child(run_loop_in_child);
    stop_and_join(thread);
}

static pid_t child_pid;

static FILE_PROC(fork_and_return) {
    aeDeleteFileEvent(loop, fd, BOTH);
    CHECK((child_pid = fork()) >= 0);
    if (child_pid == 0) alarm(60);
}

CASE(child_returns_from_an_iteration_nested_in_another_thread) {
    int status;
    inherited_pair = create_idle_pair();
    create_timer(0, block_until_finished, NULL);
    pthread_t thread = start_thread(run_main, NULL);
    wait_for_flag(&has_started);
    watch_fd(create_readable_pair().local, AE_READABLE, fork_and_return, NULL);
    CHECK(run_iteration() == 1);
    if (child_pid == 0) {
        run_loop_in_child();
        _exit(0);
    }
    CHECK(waitpid(child_pid, &status, 0) == child_pid && status == 0);
    has_finished = 1;
    stop_and_join(thread);
}

CASE(internal_fds_are_close_on_exec) {
    enum { FD_BOUND = 128 };
    int was_open[FD_BOUND], internal_fd_count = 0;
    for (int fd = 0; fd < FD_BOUND; fd++) was_open[fd] = fcntl(fd, F_GETFD) >= 0;
    aeEventLoop *el = aeCreateEventLoop(FD_BOUND / 2);
    for (int fd = 0; fd < FD_BOUND; fd++) {
        int flags = was_open[fd] ? -1 : fcntl(fd, F_GETFD);
        CHECK(flags < 0 || (flags & FD_CLOEXEC));
        internal_fd_count += flags >= 0;
    }
    aeDeleteEventLoop(el);
    CHECK(internal_fd_count > 0);
    for (int fd = 0; fd < FD_BOUND; fd++) CHECK(was_open[fd] == (fcntl(fd, F_GETFD) >= 0));
}
