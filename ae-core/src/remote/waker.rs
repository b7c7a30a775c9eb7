//! Wakes the loop from another thread or a signal handler.
//!
//! The loop sets `SLEEPING` in an atomic before each sleep, and `wake` writes to the fd only if it is the
//! first call to observe that bit. Both sides modify the same atomic, so one always observes the other:
//! no wake-up is lost, and waking a busy loop makes no system call.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU8, Ordering};
use std::{io, task};

use ae_backend::move_out_of_set;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::error::{Error, Result};

const SLEEPING: u8 = 1;
const PENDING: u8 = 2;

cfg_select! {
    any(target_os = "linux", target_os = "android") => {
        /// An eventfd, which is both read and written.
        type WakerFds = [OwnedFd; 1];

        fn open_waker_fds() -> io::Result<WakerFds> {
            use nix::sys::eventfd::{EfdFlags, EventFd};

            let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
            Ok([eventfd.into()])
        }
    }
    _ => {
        /// The read end and the write end of a pipe.
        type WakerFds = [OwnedFd; 2];

        fn open_waker_fds() -> io::Result<WakerFds> {
            let (reader, writer) = io::pipe()?;
            let fds = [OwnedFd::from(reader), OwnedFd::from(writer)];
            for fd in &fds {
                fcntl(fd, FcntlArg::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK))?;
            }
            Ok(fds)
        }
    }
}

#[derive(Debug)]
enum Target {
    Fds(WakerFds),
    /// A simulated loop never sleeps. Its simulator is notified of each wake-up instead.
    Simulator(task::Waker),
}

#[derive(Debug)]
pub(crate) struct Waker {
    state: AtomicU8,
    target: Target,
}

fn create_open_error(source: impl Into<io::Error>) -> Error {
    Error::os("open the loop's wake-up fd", source)
}

impl Waker {
    /// Created with the loop, so that waking still works after the process has reached its fd limit.
    pub(crate) fn new(set_size: usize) -> Result<Self> {
        let fds = open_waker_fds().map_err(create_open_error)?;
        let fds = fds.map(|fd| move_out_of_set(fd, set_size));
        Ok(Self { state: AtomicU8::new(0), target: Target::Fds(fds) })
    }

    pub(crate) fn new_simulated(waker: task::Waker) -> Self {
        Self { state: AtomicU8::new(0), target: Target::Simulator(waker) }
    }

    /// In a forked child, opens new files at the same fd numbers, so that existing handles keep working.
    pub(super) fn reopen_fds(&self) -> Result<()> {
        let Target::Fds(fds) = &self.target else { return Ok(()) };
        let new_fds = open_waker_fds().map_err(create_open_error)?;
        for (new_fd, old_fd) in new_fds.iter().zip(fds) {
            // SAFETY: both fds are owned here, and `old_fd` stays open throughout.
            let result = unsafe { libc::dup2(new_fd.as_raw_fd(), old_fd.as_raw_fd()) };
            Errno::result(result).map_err(create_open_error)?;
            fcntl(old_fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).map_err(create_open_error)?;
        }
        Ok(())
    }

    /// Returns the fd that becomes readable on a wake-up. A simulated loop has none.
    pub(crate) fn fd(&self) -> Option<BorrowedFd<'_>> {
        match &self.target {
            Target::Fds(fds) => Some(fds[0].as_fd()),
            Target::Simulator(_) => None,
        }
    }

    /// This function is async-signal-safe.
    pub(crate) fn wake(&self) {
        let previous_state = self.state.fetch_or(PENDING, Ordering::AcqRel);
        match &self.target {
            Target::Fds([.., write_fd]) if previous_state == SLEEPING => {
                // The write fails only if the pipe is full, and a full pipe also wakes the loop.
                while nix::unistd::write(write_fd, &1u64.to_ne_bytes()) == Err(Errno::EINTR) {}
            }
            Target::Fds(_) => {}
            Target::Simulator(waker) => waker.wake_by_ref(),
        }
    }

    #[inline]
    pub(crate) fn is_pending(&self) -> bool {
        self.state.load(Ordering::Relaxed) & PENDING != 0
    }

    /// Marks the loop as sleeping. Returns `false` if a wake-up is already pending.
    pub(super) fn try_begin_sleep(&self) -> bool {
        self.state.fetch_or(SLEEPING, Ordering::AcqRel) & PENDING == 0
    }

    /// Marks the loop as awake. Returns `true` if it has been woken since the last call.
    pub(super) fn end_sleep(&self) -> bool {
        self.state.load(Ordering::Relaxed) != 0
            && self.state.swap(0, Ordering::AcqRel) & PENDING != 0
    }

    pub(crate) fn drain(&self) {
        // The next poll reports any data that a failed or short read leaves.
        if let Some(fd) = self.fd() {
            _ = nix::unistd::read(fd, &mut [0; 64]);
        }
    }
}
