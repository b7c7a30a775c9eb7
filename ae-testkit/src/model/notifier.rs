//! Keeps a model's fd readable while the model has queued events that epoll does not report.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use ae_backend::move_out_of_set;
use libc::{POLLIN, POLLOUT};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::poller::{Key, Poller};

#[derive(Debug)]
pub(super) struct EventFdNotifier {
    eventfd: OwnedFd,
    key: Key,
}

impl EventFdNotifier {
    pub(super) fn new(poller: &mut Poller, epoll: BorrowedFd<'_>) -> nix::Result<Self> {
        let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
        // The real kernels need no second fd, so it must not occupy a number that tests depend on.
        let eventfd = move_out_of_set(eventfd.into(), 777);
        let key = poller.register(epoll, eventfd.as_raw_fd(), POLLIN)?;
        Ok(Self { eventfd, key })
    }

    /// Sets whether this notifier makes `epoll` readable.
    pub(super) fn set_pending(&self, epoll: BorrowedFd<'_>, is_pending: bool) {
        // An eventfd whose counter is zero is always writable and never readable.
        let interest = if is_pending { POLLOUT } else { POLLIN };
        assert!(self.key.rearm(epoll, interest), "eventfd {} was closed", self.eventfd.as_raw_fd());
    }
}
