/* Return values, errno and invalid arguments. */

#include "check.h"

CASE(null_loop_returns_the_error_value) {
    CHECK_FAILS(aeCreateFileEvent(NULL, 0, AE_READABLE, log_file_event, ""), EINVAL);
    CHECK_FAILS(aeCreateTimeEvent(NULL, 0, log_time_event, "", NULL), EINVAL);
    CHECK_FAILS(aeDeleteTimeEvent(NULL, 0), EINVAL);
    CHECK_FAILS(aeProcessEvents(NULL, AE_ALL_EVENTS), EINVAL);
    CHECK_FAILS(aeGetSetSize(NULL), EINVAL);
    CHECK_FAILS(aeResizeSetSize(NULL, 1), EINVAL);
    CHECK(aeGetFileEvents(NULL, 0) == AE_NONE && aeGetFileClientData(NULL, 0) == NULL);
    aeDeleteFileEvent(NULL, 0, BOTH);
    aeSetBeforeSleepProc(NULL, NULL);
    aeSetAfterSleepProc(NULL, NULL);
    aeSetDontWait(NULL, 1);
    aeStop(NULL);
    aeMain(NULL);
    aeDeleteEventLoop(NULL);
}

CASE(null_handler_or_negative_size_is_rejected) {
    CHECK_FAILS(aeCreateFileEvent(loop, create_idle_pair().local, AE_READABLE, NULL, NULL), EINVAL);
    CHECK_FAILS(aeCreateTimeEvent(loop, 0, NULL, NULL, NULL), EINVAL);
    CHECK_FAILS(aeResizeSetSize(loop, -1), EINVAL);
    errno = 0;
    CHECK(aeCreateEventLoop(-1) == NULL && errno == EINVAL);
}

CASE(negative_closed_and_huge_fds_are_rejected) {
    SocketPair pair = create_idle_pair();
    watch_fd(pair.peer, AE_READABLE, log_file_event, "peer");
    close(pair.local);
    CHECK_FAILS(aeCreateFileEvent(loop, SET_SIZE, AE_READABLE, log_file_event, ""), ERANGE);
    CHECK(aeResizeSetSize(loop, INT_MAX) == AE_OK);
    const int invalid_fds[] = {-1, INT_MIN, pair.local, INT_MAX - 1};
    for (int i = 0; i < 4; i++) {
        CHECK(aeCreateFileEvent(loop, invalid_fds[i], AE_READABLE, log_file_event, "") == AE_ERR);
        /* On some systems, select rejects a huge fd before it checks whether the fd is open. */
        CHECK(errno == EBADF || (is_backend("select") && invalid_fds[i] == INT_MAX - 1));
        aeDeleteFileEvent(loop, invalid_fds[i], BOTH);
        CHECK(aeGetFileEvents(loop, invalid_fds[i]) == AE_NONE &&
              !aeGetFileClientData(loop, invalid_fds[i]));
    }
}

CASE(masks_accumulate_and_an_fd_has_one_client_data) {
    int fd = create_readable_pair().local;
    char first_data[] = "first", second_data[] = "second";
    watch_fd(fd, AE_NONE, log_file_event, first_data);
    CHECK(aeGetFileEvents(loop, fd) == AE_NONE && poll_once() == 0);
    watch_fd(fd, AE_READABLE, log_file_event, first_data);
    watch_fd(fd, AE_WRITABLE | AE_BARRIER, log_mask, second_data);
    CHECK(aeGetFileEvents(loop, fd) == (BOTH | AE_BARRIER));
    aeDeleteFileEvent(loop, fd, AE_WRITABLE);
    CHECK(aeGetFileEvents(loop, fd) == AE_READABLE && aeGetFileClientData(loop, fd) == second_data);
    CHECK(run_iteration() == 1);
    CHECK_LOG("second");
    aeDeleteFileEvent(loop, fd, AE_READABLE);
    CHECK(aeGetFileClientData(loop, fd) == NULL && fcntl(fd, F_GETFD) >= 0);
}

CASE(set_size_cannot_shrink_below_a_watched_fd) {
    int fd = create_idle_pair().local;
    watch_fd(fd, AE_READABLE, log_file_event, "");
    CHECK_FAILS(aeResizeSetSize(loop, fd), ERANGE);
    CHECK(aeGetSetSize(loop) == SET_SIZE && aeResizeSetSize(loop, SET_SIZE) == AE_OK);
    CHECK(aeResizeSetSize(loop, fd + 1) == AE_OK);
    aeDeleteFileEvent(loop, fd, AE_READABLE);
    CHECK(aeResizeSetSize(loop, 0) == AE_OK && aeGetSetSize(loop) == 0);
}

CASE(timer_ids_count_up_from_zero_and_are_deleted_once) {
    for (long long id = 0; id < 3; id++) {
        CHECK(create_timer(0, log_time_event, "t") == id && aeDeleteTimeEvent(loop, id) == AE_OK);
    }
    CHECK(create_timer(0, log_time_event, "t") == 3 && run_iteration() == 1);
    const long long invalid_ids[] = {0, 2, 3, 4, AE_DELETED_EVENT_ID, LLONG_MIN, LLONG_MAX};
    for (int i = 0; i < 7; i++) CHECK_FAILS(aeDeleteTimeEvent(loop, invalid_ids[i]), ENOENT);
    CHECK_LOG("t");
}

CASE(iteration_with_nothing_to_wait_for_returns_immediately) {
    create_timer(0, log_time_event, "t");
    CHECK(aeProcessEvents(loop, 0) == 0 && aeProcessEvents(loop, AE_FILE_EVENTS) == 0);
    CHECK_LOG("");
}

CASE(deleting_the_loop_runs_no_finalizer_and_closes_no_fd) {
    int fd = create_idle_pair().local;
    watch_fd(fd, AE_READABLE, log_file_event, "");
    aeCreateTimeEvent(loop, HOUR_MS, log_time_event, "active", log_finalizer);
    aeDeleteTimeEvent(loop,
                      aeCreateTimeEvent(loop, HOUR_MS, log_time_event, "deleted", log_finalizer));
    aeDeleteEventLoop(loop);
    loop = NULL;
    CHECK_LOG("");
    CHECK(fcntl(fd, F_GETFD) >= 0);
}

/* The same loops as in `wrk -t8 -c8`. */
CASE(internal_fds_do_not_occupy_a_small_set) {
    aeEventLoop *loops[8];
    for (int i = 0; i < 8; i++) CHECK((loops[i] = aeCreateEventLoop(10 + 8 * 3)) != NULL);
    for (int i = 0; i < 8; i++) {
        CHECK(aeCreateFileEvent(loops[i], create_idle_pair().local, AE_READABLE, log_file_event,
                                "") == AE_OK);
    }
    for (int i = 0; i < 8; i++) aeDeleteEventLoop(loops[i]);
}

CASE(wait_reports_directions_and_timeouts) {
    SocketPair pair = create_idle_pair();
    double start_ms = get_time_ms();
    CHECK(aeWait(pair.local, AE_READABLE, 10) == 0 && get_time_ms() - start_ms >= 9);
    CHECK(aeWait(pair.local, BOTH, -1) == AE_WRITABLE);
    send_byte(pair.peer);
    CHECK(aeWait(pair.local, BOTH, LLONG_MAX) == BOTH);
    CHECK(aeWait(pair.local, AE_READABLE, LLONG_MIN) == AE_READABLE);
    close(pair.local);
    CHECK_FAILS(aeWait(pair.local, AE_READABLE, -1), EBADF);
    CHECK_FAILS(aeWait(-1, AE_READABLE, -1), EBADF);
}

CASE(wait_accepts_fd_zero) {
    CHECK(dup2(create_readable_pair().local, 0) == 0);
    CHECK(aeWait(0, AE_READABLE, 0) == AE_READABLE);
}

CASE(wait_reports_a_hang_up_as_writable) {
    int fds[2];
    CHECK(pipe(fds) == 0 && close(fds[1]) == 0);
    CHECK(aeWait(fds[0], AE_READABLE, -1) & AE_WRITABLE);
}
