/* Callbacks that nest iterations, resize the set, stop the loop or delete it. */

#include "check.h"

static int depth;

static FILE_PROC(read_and_nest) {
    read_byte(fd);
    log_event("r");
    if (depth++ == 0) CHECK(aeProcessEvents(loop, AE_FILE_EVENTS | AE_DONT_WAIT) == 2);
}

static void log_hook(aeEventLoop *el) { log_event("h"); }

CASE(nested_iteration_dispatches_each_event_once) {
    aeSetBeforeSleepProc(loop, log_hook);
    aeSetAfterSleepProc(loop, log_hook);
    for (int i = 0; i < 3; i++) {
        watch_fd(create_readable_pair().local, AE_READABLE, read_and_nest, NULL);
    }
    CHECK(run_iteration() == 1);
    CHECK_LOG("hhrrr");
    aeSetBeforeSleepProc(loop, NULL);
    aeSetAfterSleepProc(loop, NULL);
    check_loop_sleeps();
}

static FILE_PROC(nest_then_delete_self) {
    log_event("(");
    if (++depth < 3) CHECK(run_iteration() == 1);
    aeDeleteFileEvent(loop, fd, BOTH);
    log_event(")");
}

CASE(nested_iteration_reenters_the_running_handler) {
    watch_fd(create_readable_pair().local, AE_READABLE, nest_then_delete_self, NULL);
    CHECK(run_iteration() == 1);
    CHECK_LOG("((()))");
    check_loop_sleeps();
}

static void nest_in_hook(aeEventLoop *el) {
    log_event("(");
    if (depth++ == 0) CHECK(poll_once() == 1);
    aeSetBeforeSleepProc(loop, NULL);
    log_event(")");
}

CASE(before_sleep_hook_can_nest_an_iteration) {
    watch_fd(create_readable_pair().local, AE_READABLE, log_file_event, "f");
    aeSetBeforeSleepProc(loop, nest_in_hook);
    CHECK(run_iteration() == 1);
    CHECK_LOG("(()f)f");
}

static TIME_PROC(nest_main) {
    create_timer(0, stop_loop, NULL);
    aeMain(loop);
    log_event("inner");
    return 0;
}

CASE(stop_exits_all_nested_main_calls) {
    create_timer(0, nest_main, NULL);
    aeMain(loop);
    CHECK_LOG("inner");
}

static FILE_PROC(grow_and_shrink_set) {
    CHECK(aeResizeSetSize(loop, 1000000) == AE_OK && aeResizeSetSize(loop, 100) == AE_OK);
    log_event("r");
}

CASE(callback_can_resize_the_set) {
    for (int i = 0; i < 3; i++) {
        watch_fd(create_readable_pair().local, AE_READABLE, grow_and_shrink_set, NULL);
    }
    CHECK(run_iteration() == 3);
    CHECK_LOG("rrr");
}

static void add_timer(aeEventLoop *el) { create_timer(1, log_time_event, "t"); }

static void set_dont_wait(aeEventLoop *el) { aeSetDontWait(loop, 1); }

static void stop_in_finalizer(aeEventLoop *el, void *data) { aeStop(loop); }

CASE(changes_just_before_a_sleep_apply_to_that_sleep) {
    aeSetBeforeSleepProc(loop, add_timer);
    CHECK(run_iteration() == 1);
    CHECK_LOG("t");
    aeSetBeforeSleepProc(loop, set_dont_wait);
    CHECK(run_iteration() == 0);
    aeSetDontWait(loop, 0);
    aeSetBeforeSleepProc(loop, aeStop);
    aeMain(loop);
    aeSetBeforeSleepProc(loop, NULL);
    aeDeleteTimeEvent(loop,
                      aeCreateTimeEvent(loop, HOUR_MS, log_time_event, "", stop_in_finalizer));
    aeMain(loop);
    check_loop_sleeps();
}

CASE(stop_before_main_is_ignored) {
    aeStop(loop);
    check_loop_sleeps();
    aeStop(loop);
    create_timer(5, log_time_event, "t");
    create_timer(5, stop_loop, NULL);
    aeMain(loop);
    CHECK_LOG("t");
    check_loop_sleeps();
}

static FILE_PROC(nest_then_delete_loop) {
    if (depth++ == 0) {
        run_iteration();
    } else {
        aeDeleteEventLoop(loop);
        log_event("deleted");
    }
}

CASE(nested_callback_can_delete_the_loop) {
    for (int i = 0; i < 3; i++) {
        watch_fd(create_readable_pair().local, BOTH, nest_then_delete_loop, NULL);
    }
    aeCreateTimeEvent(loop, 0, log_time_event, "late", log_finalizer);
    aeMain(loop);
    loop = NULL;
    CHECK_LOG("deleted");
}

CASE(before_sleep_hook_can_delete_the_loop) {
    aeSetBeforeSleepProc(loop, aeDeleteEventLoop);
    aeSetAfterSleepProc(loop, log_hook);
    aeMain(loop);
    loop = NULL;
    CHECK_LOG("");
}
