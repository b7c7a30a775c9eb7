//! Keeps the loop's internal fds out of the range that a small set size reserves for the application.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::fcntl::{FcntlArg, fcntl};

/// Moves `fd` to a close-on-exec fd whose number is at least `set_size`, if `set_size` is small.
///
/// Programs such as wrk size the set for their own fds plus one per loop. `fd` is returned unchanged if
/// the set is large, and so has unused numbers, or if the process's fd limit prevents the move.
#[doc(alias = "move_fd_above_set_size")]
#[must_use]
pub fn move_out_of_set(fd: OwnedFd, set_size: usize) -> OwnedFd {
    // The new number must stay below `FD_SETSIZE` on every system, so that select can watch it.
    let max_set_size = libc::FD_SETSIZE.min(1024) - 64;
    if set_size > max_set_size || fd.as_raw_fd() >= set_size as RawFd {
        return fd;
    }

    match fcntl(&fd, FcntlArg::F_DUPFD_CLOEXEC(set_size as RawFd)) {
        // SAFETY: `fcntl` has just opened `duplicate`, so nothing else owns it.
        Ok(duplicate) => unsafe { OwnedFd::from_raw_fd(duplicate) },
        Err(_) => fd,
    }
}
