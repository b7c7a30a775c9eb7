/* Iterations with many ready fds, whose handlers libae calls in batches. */

#include "check.h"

enum { FILE_COUNT = 50 };

/* The expected registration of an fd, and the directions dispatched to it in this iteration. */
typedef struct {
    int fd, mask, dispatched_mask, is_changed;
    aeFileProc *on_read, *on_write;
    void *data;
} File;

static File files[FILE_COUNT];
static File *previous_file;
static int change_percent, dispatched_fd_count;

static FILE_PROC(first_proc);
static FILE_PROC(second_proc);

static void change_registration(File *file) {
    int mask = rand() % 3 + 1;
    file->is_changed = 1;
    if (rand() % 3 == 0) {
        aeDeleteFileEvent(loop, file->fd, mask);
        file->mask &= ~mask;
        return;
    }
    aeFileProc *proc = rand() % 4 ? first_proc : second_proc;
    file->data = (char *)files + rand() % sizeof files;
    watch_fd(file->fd, mask, proc, file->data);
    file->mask |= mask;
    if (mask & AE_READABLE) file->on_read = proc;
    if (mask & AE_WRITABLE) file->on_write = proc;
}

static void check_call(aeFileProc *proc, int fd, void *data, int mask) {
    File *file = files;
    while (file->fd != fd) CHECK(++file < files + FILE_COUNT);
    CHECK(mask != AE_NONE && (mask & ~file->mask) == 0 && data == file->data);
    CHECK(!(mask & AE_READABLE) || proc == file->on_read);
    CHECK(!(mask & AE_WRITABLE) || proc == file->on_write);
    /* An fd's second call is for writing, and directly follows its first. */
    CHECK(!file->dispatched_mask ||
          (file == previous_file && file->dispatched_mask == AE_READABLE && mask == AE_WRITABLE));
    dispatched_fd_count += !file->dispatched_mask;
    file->dispatched_mask |= mask;
    previous_file = file;
    if (rand() % 100 < change_percent) change_registration(&files[rand() % FILE_COUNT]);
}

static FILE_PROC(first_proc) { check_call(first_proc, fd, data, mask); }

static FILE_PROC(second_proc) { check_call(second_proc, fd, data, mask); }

CASE(each_call_matches_the_current_registration) {
    srand(1);
    for (int i = 0; i < FILE_COUNT; i++) files[i].fd = create_readable_pair().local;
    for (int round = 0; round < 600; round++) {
        change_registration(&files[rand() % FILE_COUNT]);
        for (int i = 0; i < FILE_COUNT; i++) files[i].dispatched_mask = files[i].is_changed = 0;
        change_percent = (int[]){0, 5, 50}[round % 3];
        dispatched_fd_count = 0;
        int handled_count = poll_once();
        CHECK(handled_count == dispatched_fd_count);
        for (int i = 0; i < FILE_COUNT; i++) {
            CHECK(files[i].is_changed || files[i].dispatched_mask == files[i].mask);
        }
    }
}

static FILE_PROC(ignore_event) {}

/* The first fd's handler removes the second fd's write interest, and the third's adds it again. */
static FILE_PROC(toggle_write_interest) {
    File *file = data;
    file->dispatched_mask = 1;
    if (file == &files[0]) aeDeleteFileEvent(el, files[1].fd, AE_WRITABLE);
    if (file == &files[2] && files[1].dispatched_mask) {
        watch_fd(files[1].fd, AE_WRITABLE | AE_BARRIER, log_file_event, "too early");
    }
}

CASE(fd_is_not_dispatched_again_after_the_next_fd) {
    for (int i = 0; i < 3; i++) {
        files[i].fd = create_readable_pair().local;
        watch_fd(files[i].fd, AE_READABLE, toggle_write_interest, &files[i]);
    }
    watch_fd(files[1].fd, AE_WRITABLE, ignore_event, &files[1]);
    CHECK(run_iteration() == 3);
    CHECK_LOG("");
}

static int call_count, nested_flags;

static FILE_PROC(read_and_nest_once) {
    read_byte(fd);
    if (++call_count == 3) aeProcessEvents(loop, nested_flags | AE_DONT_WAIT);
}

static void watch_all_files(aeFileProc *proc) {
    call_count = 0;
    for (int i = 0; i < FILE_COUNT; i++) {
        files[i].fd = create_readable_pair().local;
        watch_fd(files[i].fd, AE_READABLE, proc, NULL);
    }
}

CASE(nested_iteration_takes_pending_events_only_with_file_events_flag) {
    nested_flags = AE_FILE_EVENTS;
    watch_all_files(read_and_nest_once);
    CHECK(run_iteration() == 3 && call_count == FILE_COUNT);
    nested_flags = AE_TIME_EVENTS;
    watch_all_files(read_and_nest_once);
    CHECK(run_iteration() == FILE_COUNT && call_count == FILE_COUNT);
}

static FILE_PROC(delete_loop_in_third_call) {
    if (++call_count == 3) aeDeleteEventLoop(el);
}

CASE(no_handler_runs_after_loop_deletion) {
    watch_all_files(delete_loop_in_third_call);
    aeMain(loop);
    loop = NULL;
    CHECK(call_count == 3);
}

static void replace_every_fifth_file(aeEventLoop *el) {
    for (int i = 4; i < FILE_COUNT; i += 5) {
        aeDeleteFileEvent(el, files[i].fd, BOTH);
        watch_fd(files[i].fd, AE_READABLE, log_file_event, "stale");
    }
}

static FILE_PROC(count_call) { call_count++; }

CASE(registration_in_after_sleep_hook_receives_no_stale_event) {
    watch_all_files(count_call);
    aeSetAfterSleepProc(loop, replace_every_fifth_file);
    CHECK(run_iteration() == FILE_COUNT / 5 * 4 && call_count == FILE_COUNT / 5 * 4);
    CHECK_LOG("");
}
