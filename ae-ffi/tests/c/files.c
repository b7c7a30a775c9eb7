/* File events: registration and readiness. */

#include "check.h"

#include <netinet/in.h>

static SocketPair pairs[2];

static FILE_PROC(replace_other_fd) {
    int other_fd = pairs[fd == pairs[0].local].local;
    int new_fd = create_idle_pair().local;
    log_event("replaced");
    read_byte(fd);
    unwatch_and_close(other_fd);
    CHECK(dup2(new_fd, other_fd) == other_fd);
    watch_fd(other_fd, AE_READABLE, log_file_event, "stale");
}

CASE(reused_fd_receives_no_stale_event) {
    for (int i = 0; i < 2; i++) {
        pairs[i] = create_readable_pair();
        watch_fd(pairs[i].local, AE_READABLE, replace_other_fd, 0);
    }
    CHECK(run_iteration() == 1);
    CHECK_LOG("replaced");
    check_loop_sleeps();
}

static FILE_PROC(replace_own_registration) {
    aeDeleteFileEvent(loop, fd, BOTH);
    watch_fd(fd, AE_WRITABLE, log_file_event, "new");
}

CASE(handler_can_replace_its_own_registration) {
    int fd = create_readable_pair().local;
    watch_fd(fd, AE_READABLE, replace_own_registration, NULL);
    watch_fd(fd, AE_WRITABLE, log_file_event, "old");
    CHECK(run_iteration() == 1);
    CHECK_LOG("");
    CHECK(run_iteration() == 1);
    CHECK_LOG("new");
}

CASE(deleted_fd_with_an_open_duplicate_reports_no_event) {
    SocketPair pair = create_idle_pair();
    watch_fd(pair.local, AE_READABLE, log_file_event, "stale");
    CHECK(poll_once() == 0 && dup(pair.local) >= 0);
    unwatch_and_close(pair.local);
    send_byte(pair.peer);
    check_loop_sleeps();
}

CASE(fd_closed_without_deletion_can_be_registered_again) {
    for (int iterations_between = 0; iterations_between < 2; iterations_between++) {
        int fd = create_idle_pair().local;
        int new_fd = create_readable_pair().local;
        watch_fd(fd, AE_READABLE, log_file_event, "old");
        CHECK(poll_once() == 0 && close(fd) == 0);
        if (iterations_between) CHECK(poll_once() >= 0);
        CHECK(dup2(new_fd, fd) == fd);
        watch_fd(fd, AE_READABLE, log_file_event, "new");
        CHECK(run_iteration() == 1);
        CHECK_LOG("new");
        unwatch_and_close(fd);
    }
}

CASE(fd_closed_without_deletion_causes_no_call_or_busy_loop) {
    int fd = create_idle_pair().local;
    watch_fd(fd, AE_READABLE, log_file_event, "stale");
    CHECK(close(fd) == 0 && poll_once() >= 0);
    check_loop_sleeps();
    aeDeleteFileEvent(loop, fd, BOTH);
    CHECK(aeResizeSetSize(loop, 0) == AE_OK);
}

static int has_fd_setsize_limit(void) {
#ifdef __linux__
    return 0;
#else
    return is_backend("select");
#endif
}

CASE(fd_above_1024_works_or_is_rejected) {
    int fd = fcntl(create_readable_pair().local, F_DUPFD, 2000);
    if (fd < 0) skip_case_for_fd_limit();
    int result = aeCreateFileEvent(loop, fd, AE_READABLE, log_file_event, "high");
    if (result == AE_ERR && has_fd_setsize_limit()) return;
    CHECK(result == AE_OK && run_iteration() == 1);
    CHECK_LOG("high");
}

CASE(regular_files_and_dev_null_are_always_ready) {
    FILE *file = tmpfile();
    watch_fd(fileno(file), AE_READABLE, log_file_event, "r");
    watch_fd(open("/dev/null", O_RDONLY), AE_READABLE, log_file_event, "r");
    CHECK(run_iteration() == 2 && run_iteration() == 2);
    CHECK_LOG("rrrr");
    aeDeleteFileEvent(loop, fileno(file), BOTH);
    fclose(file);
}

CASE(hang_up_reports_all_watched_directions_and_preserves_input) {
    int fds[2];
    CHECK(pipe(fds) == 0);
    send_byte(fds[1]);
    close(fds[1]);
    watch_fd(fds[0], BOTH, log_mask, NULL);
    CHECK(run_iteration() == 1);
    read_byte(fds[0]);
    aeDeleteFileEvent(loop, fds[0], AE_WRITABLE);
    CHECK(run_iteration() == 1);
    CHECK_LOG("31");
}

static int create_listener(struct sockaddr_in *address) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    address->sin_family = AF_INET;
    address->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    CHECK(bind(fd, (struct sockaddr *)address, sizeof *address) == 0 && listen(fd, 1) == 0);
    CHECK(getsockname(fd, (struct sockaddr *)address, &(socklen_t){sizeof *address}) == 0);
    return fd;
}

CASE(refused_connect_reports_all_watched_directions) {
    struct sockaddr_in address = {0};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(close(create_listener(&address)) == 0 && fcntl(fd, F_SETFL, O_NONBLOCK) == 0);
    CHECK(connect(fd, (struct sockaddr *)&address, sizeof address) == -1);
    if (errno != EINPROGRESS) skip_case("connect failed synchronously");
    watch_fd(fd, AE_READABLE, log_mask, NULL);
    watch_fd(fd, AE_WRITABLE, log_file_event, "w");
    CHECK(run_iteration() == 1);
    CHECK_LOG("1w");
}

CASE(hang_up_of_an_unwatched_fd_is_not_reported) {
    SocketPair pair = create_idle_pair();
    watch_fd(pair.local, AE_READABLE, log_file_event, "stale");
    CHECK(poll_once() == 0);
    aeDeleteFileEvent(loop, pair.local, AE_READABLE);
    close(pair.peer);
    check_loop_sleeps();
}

static FILE_PROC(read_one_byte) { read_byte(fd); }

CASE(readiness_is_level_triggered) {
    SocketPair pair = create_idle_pair();
    for (int i = 0; i < 10; i++) send_byte(pair.peer);
    watch_fd(pair.local, AE_READABLE, read_one_byte, NULL);
    for (int i = 0; i < 10; i++) CHECK(run_iteration() == 1);
    check_loop_sleeps();
}

CASE(read_handler_runs_first_unless_barrier_is_set) {
    int fd = create_readable_pair().local;
    watch_fd(fd, AE_READABLE, log_mask, NULL);
    watch_fd(fd, AE_WRITABLE, log_file_event, "w");
    CHECK(run_iteration() == 1);
    watch_fd(fd, AE_WRITABLE | AE_BARRIER, log_file_event, "w");
    CHECK(run_iteration() == 1);
    CHECK_LOG("1ww1");
}

/* Covers every sequence of four calls. Each registers one of two handlers for a mask, or deletes
 * it. */
CASE(handler_for_both_directions_is_called_once) {
    static aeFileProc *const PROCS[] = {log_mask, log_file_event, NULL};
    int fd = create_readable_pair().local;
    for (int sequence = 0; sequence < 9 * 9 * 9 * 9; sequence++) {
        aeFileProc *on_read = NULL, *on_write = NULL;
        for (int digits = sequence, call_index = 0; call_index < 4; call_index++, digits /= 9) {
            int mask = digits % 3 + 1;
            aeFileProc *proc = PROCS[digits / 3 % 3];
            if (proc) {
                watch_fd(fd, mask, proc, "f");
            } else {
                aeDeleteFileEvent(loop, fd, mask);
            }
            if (mask & AE_READABLE) on_read = proc;
            if (mask & AE_WRITABLE) on_write = proc;
        }

        char expected[sizeof event_log];
        if (on_read) on_read(loop, fd, "f", on_read == on_write ? BOTH : AE_READABLE);
        if (on_write && on_write != on_read) on_write(loop, fd, "f", AE_WRITABLE);
        strcpy(expected, event_log);
        event_log[0] = '\0';
        CHECK(poll_once() == (on_read || on_write));
        CHECK_LOG(expected);
        aeDeleteFileEvent(loop, fd, BOTH);
    }
}

CASE(deleting_an_unwatched_direction_has_no_effect) {
    int fd = create_readable_pair().local;
    watch_fd(fd, AE_READABLE, log_mask, NULL);
    aeDeleteFileEvent(loop, fd, AE_WRITABLE);
    CHECK(run_iteration() == 1);
    CHECK_LOG("1");
}

/* All fds become ready at once, which also overflows io_uring's completion queue. */
CASE(ready_fds_beyond_one_poll_result_are_dispatched) {
    enum { FD_COUNT = 2500 };
    static int call_counts[FD_COUNT];
    if (has_fd_setsize_limit()) skip_case("select is limited to FD_SETSIZE fds");
    SocketPair pair = create_idle_pair();
    for (int i = 0; i < FD_COUNT; i++) {
        int duplicate_fd = dup(pair.local);
        if (duplicate_fd < 0) skip_case_for_fd_limit();
        watch_fd(duplicate_fd, AE_READABLE, count_file_event, &call_counts[i]);
    }
    CHECK(poll_once() == 0);
    send_byte(pair.peer);
    for (int handled_count = 0; handled_count < 2 * FD_COUNT;) handled_count += run_iteration();
    for (int i = 0; i < FD_COUNT; i++) CHECK(call_counts[i] > 0);
}

CASE(delete_and_close_take_effect_without_an_iteration) {
    struct sockaddr_in address = {0};
    int listener = create_listener(&address);
    SocketPair pair = create_idle_pair();
    watch_fd(listener, AE_READABLE, log_file_event, "");
    watch_fd(pair.local, AE_READABLE, log_file_event, "");
    CHECK(poll_once() == 0);
    unwatch_and_close(listener);
    unwatch_and_close(pair.local);
    CHECK(read(pair.peer, &(char){0}, 1) == 0);
    create_listener(&address);
}

/* Redis closes its listeners like this, and their ports must be free after it exits. */
CASE(exit_releases_an_fd_closed_without_deletion) {
    SocketPair pair = create_idle_pair();
    pid_t child = fork();
    if (child == 0) {
        watch_fd(pair.local, AE_READABLE, log_file_event, "");
        CHECK(poll_once() == 0 && close(pair.local) == 0);
        exit(0);
    }
    int status;
    CHECK(close(pair.local) == 0 && waitpid(child, &status, 0) == child && status == 0);
    CHECK(read(pair.peer, &(char){0}, 1) == 0);
}

static void *stop_after_delay(void *unused) {
    sleep_ms(10);
    aeStop(loop);
    return NULL;
}

static TIME_PROC(start_stop_thread) {
    *(pthread_t *)data = start_thread(stop_after_delay, NULL);
    return AE_NOMORE;
}

CASE(loop_works_at_the_fd_limit) {
    pthread_t stop_thread;
    int fd = create_readable_pair().local;
    while (dup(fd) >= 0) continue;
    CHECK(errno == EMFILE);
    errno = 0;
    CHECK(aeCreateEventLoop(SET_SIZE) == NULL && errno == EMFILE);
    watch_fd(fd, AE_READABLE, log_mask, NULL);
    CHECK(run_iteration() == 1);
    CHECK_LOG("1");
    aeDeleteFileEvent(loop, fd, AE_READABLE);
    check_loop_sleeps();
    create_timer(0, start_stop_thread, &stop_thread);
    aeMain(loop);
    join_thread(stop_thread);
}
