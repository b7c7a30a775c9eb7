//! A non-owning fd, which is registered with the loop instead of a system's socket.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

/// The system keeps ownership of the socket, because the loop drops its files before the driver, which must
/// still be able to reset the socket then.
pub(crate) struct WatchedFd(RawFd);

impl WatchedFd {
    /// The caller must remove it from the loop before it closes `fd`.
    pub(crate) fn new(fd: BorrowedFd<'_>) -> Self {
        Self(fd.as_raw_fd())
    }
}

impl AsFd for WatchedFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the driver closes the socket only after it has removed this from the loop. The type is private,
        // so only the loop can call this, and it passes the number to nothing but its backend.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}
