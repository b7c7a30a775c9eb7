/* The ae event loop for C: the interface of the ae.h in Redis 7 and 8.
 *
 * Any thread may call any function at any time. Only aeStop is async-signal-safe.
 * A callback may call any function, but must return: it must not unwind through the loop with
 * longjmp, an exception or pthread_exit.
 * A call that fails changes nothing and sets errno. A null `loop` fails with EINVAL.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0 */

#ifndef AE_H_INCLUDED
#define AE_H_INCLUDED

#ifdef __cplusplus
extern "C" {
#endif

/* Return values. */
#define AE_OK 0
#define AE_ERR (-1)

/* The bits of a file's mask. */
#define AE_NONE 0
#define AE_READABLE 1
#define AE_WRITABLE 2
#define AE_BARRIER 4 /* The write handler runs before the read handler. */

/* The flags of aeProcessEvents. */
#define AE_FILE_EVENTS 1
#define AE_TIME_EVENTS 2
#define AE_ALL_EVENTS 3
#define AE_DONT_WAIT 4
#define AE_CALL_BEFORE_SLEEP 8
#define AE_CALL_AFTER_SLEEP 16

#define AE_NOMORE (-1)           /* A timer's handler returns this to delete the timer. */
#define AE_DELETED_EVENT_ID (-1) /* No timer has this id. */

#define AE_NOTUSED(variable) ((void)(variable))

/* The public fields of a loop, in Redis 8's layout. Private state follows them, so only
 * aeCreateEventLoop can allocate a loop. No lock guards these fields against other threads' calls. */
typedef struct aeEventLoop {
    const volatile int maxfd; /* The highest watched fd, or -1. */
    const volatile int setsize;
    const volatile long long timeEventNextId; /* The id of the next timer to be created. */
    void *const reserved1[4];
    /* aeStop sets it and aeMain clears it. If a callback sets it, aeMain returns after the current
     * iteration. */
    volatile int stop;
    void *const reserved2[4];
    void *privdata[2]; /* For the application's use. Both are initially NULL. */
} aeEventLoop;

/* `mask` contains the ready directions that this call handles. */
typedef void aeFileProc(aeEventLoop *loop, int fd, void *clientData, int mask);
/* Returns the milliseconds until its next call, or AE_NOMORE. */
typedef int aeTimeProc(aeEventLoop *loop, long long id, void *clientData);
typedef void aeEventFinalizerProc(aeEventLoop *loop, void *clientData);
typedef void aeBeforeSleepProc(aeEventLoop *loop);

/* ---- Creating and configuring a loop ---- */

/* Creates a loop for fds below `setsize`, or returns NULL. Memory is allocated on demand, so a large
 * `setsize` has no cost. */
aeEventLoop *aeCreateEventLoop(int setsize);

/* Frees the loop. It closes none of the application's fds and runs no finalizer. */
void aeDeleteEventLoop(aeEventLoop *loop);

int aeGetSetSize(aeEventLoop *loop);

/* Fails with ERANGE if a watched fd is not below `setsize`. */
int aeResizeSetSize(aeEventLoop *loop, int setsize);

/* Returns "epoll", "kqueue", "evport", "select" or "uring". Do not modify or free the string. */
char *aeGetApiName(void);

/* ---- Running a loop ---- */

/* Runs the loop until aeStop is called. An aeStop before this call is ignored. */
void aeMain(aeEventLoop *loop);

/* Makes aeMain return after the current iteration, and wakes the loop if it is sleeping. */
void aeStop(aeEventLoop *loop);

/* Runs one iteration: the before-sleep hook, the poll, the after-sleep hook, file events, timers.
 * Returns the number of fds and timers that it handled, or AE_ERR if the poll failed. */
int aeProcessEvents(aeEventLoop *loop, int flags);

/* A NULL `hook` removes the current hook. */
void aeSetBeforeSleepProc(aeEventLoop *loop, aeBeforeSleepProc *hook);
void aeSetAfterSleepProc(aeEventLoop *loop, aeBeforeSleepProc *hook);

/* While `noWait` is nonzero, no iteration sleeps. */
void aeSetDontWait(aeEventLoop *loop, int noWait);

/* ---- File events ---- */

/* Adds `mask` to the mask of `fd`, and makes `proc` the handler of those directions. A function that
 * handles both directions is called once per iteration. An fd has one `clientData`, the most recent.
 * Fails with ERANGE if `fd` is not below the set size, and with EBADF if it is not open. */
int aeCreateFileEvent(aeEventLoop *loop, int fd, int mask, aeFileProc *proc, void *clientData);

/* Removes `mask` from the mask of `fd`. Removing AE_WRITABLE also removes AE_BARRIER. Delete both
 * directions before you close an fd.
 * Like aeDeleteTimeEvent, it does not wait for a handler that is running on another thread. */
void aeDeleteFileEvent(aeEventLoop *loop, int fd, int mask);

/* These return AE_NONE and NULL, respectively, if `fd` is not watched. */
int aeGetFileEvents(aeEventLoop *loop, int fd);
void *aeGetFileClientData(aeEventLoop *loop, int fd);

/* Waits for `fd`, with no timeout if `milliseconds` is negative. Returns the ready directions, 0 on
 * a timeout, or AE_ERR. An error or a hang-up is reported as AE_WRITABLE. */
int aeWait(int fd, int mask, long long milliseconds);

/* ---- Time events ---- */

/* Returns the timer's id, or AE_ERR. A loop's ids count up from 0. `finalizer` may be NULL; it runs
 * once the timer has been deleted and its handler has returned, before the next sleep. */
long long aeCreateTimeEvent(aeEventLoop *loop, long long milliseconds, aeTimeProc *proc,
                            void *clientData, aeEventFinalizerProc *finalizer);

/* Fails with ENOENT if `id` is not an active timer. */
int aeDeleteTimeEvent(aeEventLoop *loop, long long id);

/* Not in Redis's ae.h. Allows a timer to be delayed by up to `microseconds`, so that it shares a
 * wake-up with other timers. The default is 1,000. A timer is never delayed if there is no other to
 * share with, or if its delay is 10 ms or less. */
int aeSetTimerSlack(aeEventLoop *loop, long long microseconds);

#ifdef __cplusplus
}
#endif

#endif
