//! Embedding in another event loop, the host loop.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use ae_backend::{ApiBackend, Wait};

use super::Flags;
use crate::error::Result;
use crate::event_loop::EventLoop;

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Returns an fd for a host loop to watch, or `None` with the select backend. After
    /// [`prepare_sleep`](Self::prepare_sleep), the fd is readable while this loop has pending events.
    ///
    /// Do not duplicate it: with event ports, closing a duplicate removes every registration.
    #[doc(alias = "backend_fd")]
    #[must_use]
    pub fn poll_fd(&self) -> Option<BorrowedFd<'_>> {
        self.files.backend_fd()
    }

    /// Prepares for a host loop to sleep on [`poll_fd`](Self::poll_fd), and returns the timeout for that
    /// sleep, or `None` if there is no timeout.
    ///
    /// It runs the before-sleep hooks and deferred calls, submits all pending changes to the kernel,
    /// and lets other threads and signals wake the host. Call it last before each sleep. An edge-triggered
    /// host, such as tokio, must run iterations until one handles no events.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use ae_core::{EventLoop, Flags, Mask, Rearm};
    ///
    /// let mut el = EventLoop::<bool>::unbounded()?;
    /// el.create_time_event(Duration::from_millis(1), |_, is_done, _| {
    ///     *is_done = true;
    ///     Rearm::NoMore
    /// });
    /// let mut is_done = false;
    /// while !is_done {
    ///     let timeout = el.prepare_sleep(&mut is_done)?;
    ///     if let Some(fd) = el.poll_fd() {
    ///         ae_core::wait(fd, Mask::READABLE, timeout)?; // The host's sleep.
    ///     }
    ///     el.process_events(&mut is_done, Flags::ALL_EVENTS | Flags::DONT_WAIT | Flags::CALL_AFTER_SLEEP)?;
    /// }
    /// # Ok::<(), ae_core::Error>(())
    /// ```
    ///
    /// # Errors
    /// The kernel rejects the entire batch of changes, or iterations are nested too deeply.
    #[doc(alias = "backend_timeout")]
    pub fn prepare_sleep(&mut self, state: &mut S) -> Result<Option<Duration>> {
        self.iteration.is_embedded = true;
        let wait =
            self.enter_loop(|el| el.run_before_sleep_phase(state, Flags::FULL_TURN, true))?;
        self.files.flush_backend()?;

        if self.files.has_event_without_poll() || !self.remote.try_begin_sleep() {
            return Ok(Some(Duration::ZERO));
        }
        Ok(match wait {
            Wait::No => Some(Duration::ZERO),
            Wait::Until(deadline) => Some(deadline - self.clock.read()),
            Wait::Forever => None,
        })
    }
}
