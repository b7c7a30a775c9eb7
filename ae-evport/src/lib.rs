//! The event port backend of the ae event loop, for illumos and Solaris.
//!
//! Use it through `ae-core`, where `EvPort` is the default on those systems. The logic is generic
//! over a [`Kernel`] and also compiles on Linux, so that tests can run it on a model. Elsewhere
//! this crate is empty.
//!
//! An association is one-shot. The backend makes it level-triggered by reassociating the fd before the
//! next wait, when the handlers have run and the interest is final.
#![cfg(any(target_os = "illumos", target_os = "solaris", target_os = "linux"))]

mod kernel;
#[cfg(not(target_os = "linux"))]
mod native;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use ae_backend::{Added, ApiBackend, FiredQueue, Mask, Wait, move_out_of_set};
use libc::{c_short, pollfd};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

pub use kernel::{Event, Kernel};
#[cfg(not(target_os = "linux"))]
pub use native::{EvPort, Native};

/// The maximum number of events per poll. The remainder stays at the head of the port's queue.
const MAX_EVENTS: usize = 1024;

#[derive(Clone, Copy, Debug, Default)]
struct Watch {
    /// The directions that the loop has requested.
    interest: Mask,
    /// The directions that the kernel watches. It is empty once the fd's event has been retrieved.
    associated: Mask,
    /// Whether the fd is in `EvPortOn::changed_fds`.
    is_queued: bool,
}

/// The event port backend on the kernel `K`.
#[derive(Debug)]
pub struct EvPortOn<K> {
    kernel: K,
    port: OwnedFd,
    /// Indexed by fd.
    watches: Vec<Watch>,
    /// The fds whose association may differ from their interest.
    changed_fds: Vec<RawFd>,
    events: Box<[Event]>,
    retrieved_fds: Vec<pollfd>,
}

impl<K: Kernel> EvPortOn<K> {
    fn associate_fd(&mut self, fd: RawFd, interest: Mask) -> nix::Result<()> {
        let events = interest.to_poll_events().into();
        self.kernel.associate(self.port.as_fd(), fd, events).map_err(normalize_errno)?;

        // Grow the table only after the kernel has validated `fd`, which bounds its value.
        if self.watches.len() <= fd as usize {
            self.watches.resize(fd as usize + 1, Watch::default());
        }
        let watch = &mut self.watches[fd as usize];
        watch.interest = interest;
        watch.associated = interest;
        Ok(())
    }

    fn dissociate_fd(&mut self, fd: RawFd) -> nix::Result<()> {
        let watch = &mut self.watches[fd as usize];
        watch.interest = Mask::NONE;
        watch.associated = Mask::NONE;

        // Even an fd whose event has been retrieved counts against the port's quota until this call.
        match self.kernel.dissociate(self.port.as_fd(), fd) {
            Err(Errno::ENOENT) => Ok(()),
            result => result.map_err(normalize_errno),
        }
    }

    fn set_interest(&mut self, fd: RawFd, interest: Mask) {
        let watch = &mut self.watches[fd as usize];
        watch.interest = interest;
        if !watch.is_queued {
            watch.is_queued = true;
            self.changed_fds.push(fd);
        }
    }

    fn associate_changed_fds(&mut self, fired: &mut FiredQueue) {
        for index in 0..self.changed_fds.len() {
            let fd = self.changed_fds[index];
            let watch = &mut self.watches[fd as usize];
            watch.is_queued = false;

            let interest = watch.interest;
            if interest != watch.associated
                && let Err(errno) = self.associate_fd(fd, interest)
            {
                // Only the first error is reported.
                let _ = self.dissociate_fd(fd);
                fired.push_failure(fd, errno as i32);
            }
        }
        self.changed_fds.clear();
    }

    /// Calls `port_getn` once, and stores the fds of its events in `retrieved_fds`.
    fn retrieve_events(&mut self, timeout: Option<Duration>) -> nix::Result<()> {
        // A failed call may deliver events, or leave `count` unchanged. Every real event has a non-zero
        // source, so if the first source is still zero after the call, no event was delivered.
        self.events[0].source = 0;
        let mut count = 1;
        let result = self.kernel.getn(self.port.as_fd(), &mut self.events, &mut count, timeout);
        let event_count = if self.events[0].source == 0 { 0 } else { count as usize };

        self.retrieved_fds.clear();
        for index in 0..event_count {
            let event = self.events[index];
            let watch = &mut self.watches[event.object];
            watch.associated = Mask::NONE;

            let fd = event.object as RawFd;
            let interest = watch.interest;
            self.retrieved_fds.push(pollfd { fd, events: interest.to_poll_events(), revents: 0 });
            self.set_interest(fd, interest);
        }
        result
    }

    /// An event's bits are from the time it was queued: the data may have been consumed since, and the
    /// other direction may have become ready. One poll(2) over the batch gets the current readiness.
    fn report_ready_fds(&mut self, fired: &mut FiredQueue) {
        if self.retrieved_fds.is_empty() {
            return;
        }

        // SAFETY: the pointer and the count describe `retrieved_fds`. nix's wrapper cannot take a closed fd.
        let result = unsafe {
            libc::poll(self.retrieved_fds.as_mut_ptr(), self.retrieved_fds.len() as _, 0)
        };
        for (entry, event) in self.retrieved_fds.iter().zip(&self.events) {
            let revents = if result < 0 { event.events as c_short } else { entry.revents };
            if revents != 0 {
                fired.push(entry.fd, Mask::from_poll_events(revents));
            }
        }
    }
}

/// Associates and dissociates a temporary pipe. A port's first association looks up the port by the fd that
/// it was created with, so it must happen before that fd is closed.
fn make_first_association(kernel: &mut impl Kernel, port: BorrowedFd<'_>) -> io::Result<()> {
    let (reader, _writer) = io::pipe()?;
    kernel.associate(port, reader.as_raw_fd(), libc::POLLIN.into())?;
    Ok(kernel.dissociate(port, reader.as_raw_fd())?)
}

/// Event ports return `EBADFD` instead of `EBADF` for a closed fd.
fn normalize_errno(errno: Errno) -> Errno {
    if errno == Errno::EBADFD { Errno::EBADF } else { errno }
}

impl<K: Kernel> ApiBackend for EvPortOn<K> {
    const NAME: &'static str = "evport";

    fn api_create(set_size: usize) -> io::Result<Self> {
        let mut kernel = K::default();
        let port = kernel.create()?;
        fcntl(&port, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;

        // Closing a duplicate removes every association, so the port must be moved before it is used.
        let can_move = make_first_association(&mut kernel, port.as_fd()).is_ok();
        Ok(Self {
            kernel,
            port: if can_move { move_out_of_set(port, set_size) } else { port },
            watches: Vec::new(),
            changed_fds: Vec::new(),
            events: vec![Event::default(); MAX_EVENTS].into(),
            retrieved_fds: Vec::new(),
        })
    }

    fn api_add_event(&mut self, fd: RawFd, old: Mask, added: Mask) -> io::Result<Added> {
        self.associate_fd(fd, old | added)?;
        Ok(Added::Watched)
    }

    fn api_del_event(&mut self, fd: RawFd, old: Mask, removed: Mask) -> io::Result<()> {
        if old == removed {
            return Ok(self.dissociate_fd(fd)?);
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
            self.associate_changed_fds(fired);
            let effective_wait = if fired.is_empty() { wait } else { Wait::No };
            let result = self.retrieve_events(effective_wait.next_timeout());
            self.report_ready_fds(fired);

            match result {
                // The port's timeout uses the wall clock, so `ETIME` may occur before the deadline.
                Ok(()) | Err(Errno::ETIME) if fired.is_empty() && !wait.is_over() => {}
                Ok(()) | Err(Errno::ETIME | Errno::EINTR) => return Ok(()),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn api_flush(&mut self, fired: &mut FiredQueue) -> io::Result<()> {
        self.associate_changed_fds(fired);
        Ok(())
    }

    fn api_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.port.as_fd())
    }
}
