//! Checks whether an fd is open.

use std::os::fd::RawFd;

/// Returns `true` if `fd` is open.
///
/// A C caller can pass any integer as an fd. A backend whose kernel interface does not validate the fd
/// at registration calls this before it grows a table that is indexed by fd.
#[must_use]
pub fn is_open(fd: RawFd) -> bool {
    // SAFETY: the call takes no pointer, and the kernel validates `fd`.
    unsafe { libc::fcntl(fd, libc::F_GETFD) >= 0 }
}
