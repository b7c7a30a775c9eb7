//! The differences between kqueue implementations. Three dialects cover every known difference
//! between the kernels, so each also includes quirks of OpenBSD, DragonFly or an older release.

use std::time::Duration;

use ae_backend::TimeoutOverrun;

/// One system's kqueue behaviour. Each list of errnos is used round-robin.
pub trait Dialect: Default + 'static {
    /// `EVFILT_READ` and `EVFILT_WRITE`.
    const FILTERS: [i32; 2] = [-1, -2];
    /// Whether a new queue is close-on-exec.
    const CLOSE_ON_EXEC: bool = false;
    /// Whether the result of a change preserves the change's flags.
    const PRESERVES_CHANGE_FLAGS: bool = false;
    /// Whether later changes are applied after an `EV_RECEIPT` result did not fit in the event list.
    const CONTINUES_WHEN_RESULTS_ARE_FULL: bool = false;
    /// Whether write events precede read events in every second scan.
    const ALTERNATES_FILTER_ORDER: bool = false;
    /// Whether the write filter is added although the pipe has no reader and the add fails.
    const ADDS_FILTER_DESPITE_ERROR: bool = false;
    /// Whether a write filter is deleted after it reports that the pipe has no reader.
    const BROKEN_PIPE_IS_ONE_SHOT: bool = false;
    /// Whether a filter is deleted after it reports that its terminal was revoked.
    const REVOKED_TERMINAL_IS_ONE_SHOT: bool = false;
    /// Whether a full pipe's write filter misses the close of the read end, and a FIFO's write
    /// filter always reports EOF.
    const FAULTY_PIPES: bool = false;
    /// Whether a full Unix socket becomes only readable when its peer calls `shutdown(SHUT_RDWR)`.
    const SHUTDOWN_LEAVES_WRITER_BLOCKED: bool = false;
    /// Whether a read filter that is added before `listen` never reports a connection.
    const MISSES_LATER_LISTEN: bool = false;
    /// Whether the kqueue fd stays readable after an event, until a call detects that the filter is
    /// not ready.
    const STAYS_READABLE: bool = false;
    /// Whether fstat(2) reports an inotify fd as a regular file.
    const INOTIFY_IS_REGULAR_FILE: bool = false;
    /// Whether events follow the results of changes in one call.
    const MIXES_RESULTS: bool = false;
    /// Additional flags on an event with `EV_EOF`.
    const EXTRA_EOF_FLAGS: u32 = 0;
    /// The percentage by which a wait exceeds its timeout.
    const TIMEOUT_OVERRUN_PERCENT: u32 = 0;
    /// The overrun that the backend compensates for when it is compiled for this system.
    const ASSUMED_OVERRUN: TimeoutOverrun = TimeoutOverrun::LINUX;
    /// Timeouts are rounded up to a multiple of this duration.
    const TICK: Duration = Duration::from_nanos(1);
    /// The errnos for deleting a filter of a closed fd.
    const DELETE_CLOSED_FD_ERRNOS: &[i32];
    /// The errnos for adding the write filter to a pipe that has no reader.
    const BROKEN_PIPE_ERRNOS: &[i32];
    /// The errnos for adding `/dev/null`. If the list is empty, the fd is accepted and always ready.
    const DEV_NULL_ERRNOS: &[i32];
}

/// macOS, with the broken-pipe behaviour of version 10.10.
#[derive(Debug, Default)]
pub struct MacOs;

impl Dialect for MacOs {
    const CLOSE_ON_EXEC: bool = true;
    const PRESERVES_CHANGE_FLAGS: bool = true;
    const CONTINUES_WHEN_RESULTS_ARE_FULL: bool = true;
    const ADDS_FILTER_DESPITE_ERROR: bool = true;
    const REVOKED_TERMINAL_IS_ONE_SHOT: bool = true;
    const SHUTDOWN_LEAVES_WRITER_BLOCKED: bool = true;
    const DELETE_CLOSED_FD_ERRNOS: &[i32] = &[libc::ENOENT];
    const BROKEN_PIPE_ERRNOS: &[i32] = &[libc::EPIPE];
    const DEV_NULL_ERRNOS: &[i32] = &[libc::ENXIO, libc::EINVAL];
}

/// FreeBSD, as observed on version 14.1, with DragonFly's `EV_NODATA` and `EV_HUP`.
#[derive(Debug, Default)]
pub struct FreeBsd;

impl Dialect for FreeBsd {
    const ALTERNATES_FILTER_ORDER: bool = true;
    const SHUTDOWN_LEAVES_WRITER_BLOCKED: bool = true;
    const STAYS_READABLE: bool = true;
    // The largest measured overrun is 36 ms on a timeout of 500 ms.
    const TIMEOUT_OVERRUN_PERCENT: u32 = 8;
    const ASSUMED_OVERRUN: TimeoutOverrun = TimeoutOverrun::FREEBSD;
    const BROKEN_PIPE_IS_ONE_SHOT: bool = true;
    const INOTIFY_IS_REGULAR_FILE: bool = true;
    const EXTRA_EOF_FLAGS: u32 = 0x1000 | 0x800;
    const DELETE_CLOSED_FD_ERRNOS: &[i32] = &[libc::EBADF, ENOTCAPABLE];
    const BROKEN_PIPE_ERRNOS: &[i32] = &[libc::EPIPE, libc::EPERM];
    const DEV_NULL_ERRNOS: &[i32] = &[libc::EOPNOTSUPP, libc::ENODEV];
}

const ENOTCAPABLE: i32 = 93;

/// NetBSD, as observed on version 7.99.34. Its tick of 10 ms is shortened to keep tests fast.
#[derive(Debug, Default)]
pub struct NetBsd;

impl Dialect for NetBsd {
    const FILTERS: [i32; 2] = [0, 1];
    const FAULTY_PIPES: bool = true;
    const SHUTDOWN_LEAVES_WRITER_BLOCKED: bool = true;
    const MISSES_LATER_LISTEN: bool = true;
    const STAYS_READABLE: bool = true;
    const TICK: Duration = Duration::from_millis(1);
    const DELETE_CLOSED_FD_ERRNOS: &[i32] = &[libc::EBADF];
    const BROKEN_PIPE_ERRNOS: &[i32] = &[libc::EBADF];
    const DEV_NULL_ERRNOS: &[i32] = &[];
}

/// libkqueue, which emulates kqueue in user space. Only its mixed results are modelled.
#[derive(Debug, Default)]
pub struct Libkqueue;

impl Dialect for Libkqueue {
    const PRESERVES_CHANGE_FLAGS: bool = true;
    const MIXES_RESULTS: bool = true;
    const DELETE_CLOSED_FD_ERRNOS: &[i32] = &[libc::EBADF];
    const BROKEN_PIPE_ERRNOS: &[i32] = &[libc::EPIPE];
    const DEV_NULL_ERRNOS: &[i32] = &[libc::EINVAL];
}
