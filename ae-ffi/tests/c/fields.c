/* The public fields of aeEventLoop. */

#include "check.h"

#include <stddef.h>

/* The members of Redis 8's struct, by type. */
typedef struct {
    int maxfd, setsize;
    long long next_id;
    int table_length;
    void *tables[3];
    int stop;
    void *backend, *hooks[2];
    int flags;
    void *privdata[2];
} Redis8EventLoop;

CASE(header_matches_the_redis_8_layout) {
    CHECK(offsetof(aeEventLoop, timeEventNextId) == offsetof(Redis8EventLoop, next_id));
    CHECK(offsetof(aeEventLoop, stop) == offsetof(Redis8EventLoop, stop));
    CHECK(offsetof(aeEventLoop, privdata) == offsetof(Redis8EventLoop, privdata));
    CHECK(sizeof(aeEventLoop) == sizeof(Redis8EventLoop));
}

CASE(maxfd_is_the_highest_watched_fd) {
    int low_fd = create_idle_pair().local;
    int middle_fd = create_idle_pair().local;
    int high_fd = create_idle_pair().local;
    CHECK(loop->maxfd == -1);
    watch_fd(high_fd, BOTH, log_file_event, "");
    watch_fd(low_fd, AE_READABLE, log_file_event, "");
    watch_fd(middle_fd, AE_READABLE, log_file_event, "");
    CHECK_FAILS(aeCreateFileEvent(loop, SET_SIZE - 1, AE_READABLE, log_file_event, ""), EBADF);
    aeDeleteFileEvent(loop, middle_fd, BOTH);
    aeDeleteFileEvent(loop, high_fd, AE_WRITABLE);
    CHECK(loop->maxfd == high_fd);
    aeDeleteFileEvent(loop, high_fd, AE_READABLE);
    CHECK(loop->maxfd == low_fd);
    aeDeleteFileEvent(loop, low_fd, BOTH);
    CHECK(loop->maxfd == -1);
}

CASE(setsize_and_next_timer_id_are_up_to_date) {
    CHECK(loop->setsize == SET_SIZE && loop->timeEventNextId == 0);
    CHECK(aeResizeSetSize(loop, 50) == AE_OK && aeResizeSetSize(loop, -1) == AE_ERR);
    CHECK(create_timer(HOUR_MS, log_time_event, "") == 0 && aeDeleteTimeEvent(loop, 0) == AE_OK);
    CHECK(loop->setsize == 50 && loop->timeEventNextId == 1);
}

static TIME_PROC(set_stop_field) {
    CHECK(el->stop == 0);
    el->stop = 1;
    return AE_NOMORE;
}

CASE(stop_field_is_readable_and_writable) {
    create_timer(1, stop_loop, NULL);
    while (!loop->stop) CHECK(run_iteration() >= 0);
    create_timer(1, set_stop_field, NULL);
    aeMain(loop);
    CHECK(loop->stop == 1);
}

static void log_privdata(aeEventLoop *el) {
    log_event(el->privdata[0]);
    log_event(el->privdata[1]);
}

CASE(privdata_is_not_modified_by_the_library) {
    CHECK(loop->privdata[0] == NULL && loop->privdata[1] == NULL);
    loop->privdata[0] = "a";
    loop->privdata[1] = "b";
    aeSetBeforeSleepProc(loop, log_privdata);
    watch_fd(create_readable_pair().local, AE_READABLE, log_file_event, "f");
    create_timer(0, stop_loop, NULL);
    aeMain(loop);
    log_privdata(loop);
    CHECK_LOG("abfab");
}

static FILE_PROC(overwrite_fields) {
    memset((void *)el, *(int *)data, sizeof(Redis8EventLoop));
    log_event("o");
}

CASE(overwriting_the_fields_does_not_corrupt_the_loop) {
    int fd = create_readable_pair().local, fill_byte;
    watch_fd(fd, AE_READABLE, overwrite_fields, &fill_byte);
    for (fill_byte = 0; fill_byte < 256; fill_byte++) {
        CHECK(create_timer(0, log_time_event, "t") == fill_byte && run_iteration() == 2);
        CHECK_LOG("ot");
    }
    CHECK(aeGetSetSize(loop) == SET_SIZE);
    unwatch_and_close(fd);
    CHECK(loop->maxfd == -1);
    check_loop_sleeps();
}
