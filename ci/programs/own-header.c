/* Compiled with a third-party ae.h. Checks the fields that libae maintains in every layout, and
 * that the loop still works after the entire struct is overwritten. */

#include <ae.h>
#include <string.h>
#include <unistd.h>

#include "common.h"

static int handled_count;

static void overwrite_fields(aeEventLoop *el) { memset((void *)el, 0xa5, sizeof *el); }

static void on_file(aeEventLoop *el, int fd, void *data, int mask) {
    overwrite_fields(el);
    aeDeleteFileEvent(el, fd, AE_READABLE);
    handled_count++;
}

static int on_timer(aeEventLoop *el, long long id, void *data) {
    overwrite_fields(el);
    handled_count++;
    return AE_NOMORE;
}

static int stop_loop(aeEventLoop *el, long long id, void *data) {
    handled_count++;
    aeStop(el);
    return AE_NOMORE;
}

int main(void) {
    int fds[2];
    aeEventLoop *el = aeCreateEventLoop(100);
    check_condition(el && pipe(fds) == 0 && write(fds[1], "x", 1) == 1,
                    "cannot create the loop or pipe");
    aeCreateFileEvent(el, fds[0], AE_READABLE, on_file, NULL);
    aeCreateTimeEvent(el, 0, on_timer, NULL, NULL);
    check_condition(el->maxfd == fds[0] && el->setsize == 100 && el->timeEventNextId == 1,
                    "maxfd, setsize or timeEventNextId is incorrect");

    overwrite_fields(el);
    check_condition(aeProcessEvents(el, AE_ALL_EVENTS) == 2 && handled_count == 2,
                    "expected 2 handled events");
    check_condition(aeGetSetSize(el) == 100 && aeGetFileEvents(el, fds[0]) == AE_NONE,
                    "expected the set size 100 and the mask AE_NONE");
    check_condition(aeCreateTimeEvent(el, 1, stop_loop, NULL, NULL) == 1,
                    "expected the timer id 1");
    aeMain(el);
    check_condition(handled_count == 3, "aeMain returned before the last timer ran");
    aeDeleteEventLoop(el);
    printf("%zu bytes overwritten, and the loop still works\n", sizeof *el);
    return 0;
}
