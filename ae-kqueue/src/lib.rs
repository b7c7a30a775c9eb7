//! The kqueue backend of the ae event loop, for Apple's systems and the BSDs.
//!
//! Use it through `ae-core`, where `Kqueue` is the default on those systems. The logic is generic
//! over a [`Kernel`] and compiles on every Unix, so that tests can run it on a model.
//!
//! An fd's first registration and its last deletion are submitted immediately. Every other change is
//! batched with the next wait.

mod changes;
mod events;
mod fifo;
mod kernel;
mod native;
mod watch;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::{io, mem};

use ae_backend::{Added, ApiBackend, FiredQueue, Mask, Wait, move_out_of_set};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

pub use kernel::{Event, FileStatus, Kernel};
#[cfg(any(
    target_vendor = "apple",
    target_os = "dragonfly",
    target_os = "freebsd",
    target_os = "netbsd",
    target_os = "openbsd"
))]
pub use native::{Kqueue, Native};
use watch::Watch;

/// The kqueue backend on the kernel `K`.
#[derive(Debug)]
pub struct KqueueOn<K> {
    kernel: K,
    /// `None` after `api_disown`.
    queue: Option<OwnedFd>,
    /// Indexed by fd.
    watches: Vec<Watch>,
    /// The number of fds whose interest is not empty.
    watched_count: usize,
    /// The fds whose registered filters may differ from the required ones.
    changed_fds: Vec<RawFd>,
    /// The FIFOs that poll(2) watches instead of a faulty write filter.
    full_fifos: Vec<libc::pollfd>,
    changes: Vec<Event>,
    results: Vec<Event>,
}

impl<K: Kernel> ApiBackend for KqueueOn<K> {
    const NAME: &'static str = "kqueue";

    fn api_create(set_size: usize) -> io::Result<Self> {
        let mut kernel = K::default();
        let queue = kernel.kqueue()?;
        fcntl(&queue, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        Ok(Self {
            kernel,
            queue: Some(move_out_of_set(queue, set_size)),
            watches: Vec::new(),
            watched_count: 0,
            changed_fds: Vec::new(),
            full_fifos: Vec::new(),
            changes: Vec::new(),
            results: Vec::new(),
        })
    }

    fn api_add_event(&mut self, fd: RawFd, old: Mask, added: Mask) -> io::Result<Added> {
        Ok(self.register_fd(fd, old | added)?)
    }

    fn api_del_event(&mut self, fd: RawFd, old: Mask, removed: Mask) -> io::Result<()> {
        if old == removed {
            return Ok(self.deregister_fd(fd)?);
        }
        self.set_interest(fd, old - removed);
        Ok(())
    }

    fn api_change_event(&mut self, fd: RawFd, _old: Mask, new: Mask) -> io::Result<Added> {
        self.set_interest(fd, new);
        Ok(Added::Watched)
    }

    fn api_poll(&mut self, wait: Wait, fired: &mut FiredQueue) -> io::Result<()> {
        loop {
            match self.poll_once(wait.next_timeout_for(K::TIMEOUT_OVERRUN), fired) {
                Ok(()) if fired.is_empty() && !wait.is_over() => {}
                Ok(()) | Err(Errno::EINTR) => return Ok(()),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn api_flush(&mut self, fired: &mut FiredQueue) -> io::Result<()> {
        // A host loop watches only the kqueue fd, so full FIFOs need their faulty filters restored. Those
        // cause spurious wake-ups, but without them the host would never wake.
        self.restore_fifo_filters(|_| true);
        Ok(self.flush_changes(false, fired)?)
    }

    fn api_fd(&self) -> Option<BorrowedFd<'_>> {
        self.queue.as_ref().map(AsFd::as_fd)
    }

    fn api_disown(&mut self) {
        // A forked child does not inherit the kqueue, so the fd may have been reused for another file.
        mem::forget(self.queue.take());
    }
}
