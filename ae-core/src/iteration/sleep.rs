//! The wait for events in each iteration.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use ae_backend::{ApiBackend, Mask, Time, Wait};

use crate::clock::Advance;
use crate::error::{Error, Result};
use crate::event_loop::EventLoop;
use crate::metrics::TimeCategory;
use crate::wait::poll_fds;

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Waits until `wait` expires, another thread wakes the loop or, if `with_files`, a file is ready.
    ///
    /// The common path to the backend is fully inlined, because the kernel's mitigations for speculative
    /// execution make the processor mispredict every return after a system call.
    #[inline(always)]
    pub(super) fn wait_for_events(&mut self, wait: Wait, with_files: bool) -> Result<()> {
        if with_files {
            self.files.start_batch(self.serials.watermark());
        }

        self.recorder.end_interval(TimeCategory::Busy);
        let result = match (wait, self.clock.advance_mode()) {
            (Wait::Until(_) | Wait::Forever, Some(Advance::Externally)) => {
                Err(create_deadlock_error())
            }
            (Wait::Until(deadline), Some(advance)) => {
                self.wait_in_virtual_time(deadline, advance, with_files)
            }
            (Wait::Until(_) | Wait::Forever, None) if !self.iteration.busy_poll.limit.is_zero() => {
                self.spin_and_sleep(wait, with_files)
            }
            _ => self.poll_events(wait, with_files),
        };
        self.recorder.end_interval(TimeCategory::Polling);

        if with_files {
            self.files.complete_batch();
        }
        result.map(drop)
    }

    #[cold]
    fn wait_in_virtual_time(
        &mut self,
        deadline: Time,
        advance: Advance,
        with_files: bool,
    ) -> Result<bool> {
        let is_due = deadline <= self.clock.read();
        let can_advance = advance == Advance::WhenIdle && !self.remote.has_pending_jobs();
        let wait = if is_due || can_advance { Wait::No } else { Wait::Forever };

        let has_events = self.poll_events(wait, with_files)?;
        if can_advance && !has_events {
            self.clock.advance_to(deadline);
        }
        Ok(has_events)
    }

    /// Polls so that another thread can interrupt the wait. Returns `true` if an event or a wake-up is
    /// pending.
    #[inline(always)]
    pub(super) fn poll_events(&mut self, wait: Wait, with_files: bool) -> Result<bool> {
        let wait = if wait != Wait::No && self.remote.try_begin_sleep() { wait } else { Wait::No };
        let has_events =
            if with_files { self.files.poll(wait)? } else { self.poll_internal_fds(wait)? };
        Ok(has_events || self.remote.waker().is_pending())
    }

    /// The poll of an iteration without file events. It bypasses the backend, where a ready file would
    /// end every wait immediately.
    #[cold]
    fn poll_internal_fds(&mut self, wait: Wait) -> Result<bool> {
        let mut fds = Vec::new();
        #[cfg(feature = "signals")]
        fds.extend(self.pidfds());
        if wait != Wait::No {
            fds.extend(self.remote.waker().fd());
        }

        let events = poll_fds(&fds, Mask::READABLE, wait)?;
        for event in &events {
            self.handle_internal_fd_event(event.fd);
        }
        Ok(!events.is_empty())
    }

    /// Handles an event on an fd that has no registered file: the wake-up fd or a child's pidfd. Any other
    /// `fd` belongs to a file that was closed after the poll, and is ignored.
    #[cold]
    #[inline(never)]
    pub(crate) fn handle_internal_fd_event(&mut self, fd: RawFd) {
        // A child that was forked during this batch must not consume its parent's events.
        if self.files.is_inherited() {
            return;
        }

        if self.remote.waker().fd().is_some_and(|waker_fd| waker_fd.as_raw_fd() == fd) {
            self.remote.waker().drain();
        }
        #[cfg(feature = "signals")]
        self.handle_pidfd_event(fd);
    }
}

#[cold]
fn create_deadlock_error() -> Error {
    let message = "no event can occur until this callback returns to the simulator";
    Error::os("wait in a simulated loop", io::Error::new(io::ErrorKind::Deadlock, message))
}
