//! The results of a poll.

use std::os::fd::RawFd;

use crate::Mask;

/// An fd that a poll reported as ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fired {
    /// The ready fd.
    pub fd: RawFd,
    /// The ready directions, plus hang-up and error if the kernel reports them.
    pub mask: Mask,
}

/// An fd that the backend stopped watching because of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The affected fd.
    pub fd: RawFd,
    /// The error code from the kernel.
    pub errno: i32,
}

/// The results of one poll. The loop reuses the queue, so a steady-state iteration does not allocate.
#[derive(Debug, Default)]
pub struct FiredQueue {
    /// The ready fds, each at most once.
    pub ready: Vec<Fired>,
    /// The fds that the backend stopped watching because of an error.
    pub failures: Vec<Failure>,
}

impl FiredQueue {
    /// Reports that `fd` is ready for `mask`.
    #[inline]
    pub fn push(&mut self, fd: RawFd, mask: Mask) {
        self.ready.push(Fired { fd, mask });
    }

    /// Reports that a deferred change to `fd` failed, or that `fd` is closed. The backend must have
    /// deregistered `fd` in both directions. The loop pauses the file and notifies its handler.
    pub fn push_failure(&mut self, fd: RawFd, errno: i32) {
        self.failures.push(Failure { fd, errno });
    }

    /// Returns `true` if the queue contains no ready fds and no failures.
    #[inline]
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.ready.is_empty() && self.failures.is_empty()
    }
}
