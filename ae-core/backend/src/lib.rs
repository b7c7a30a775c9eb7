//! The contract between the ae event loop and its polling backends.
//!
//! Use these items through `ae_core`, which re-exports them. They are in a separate package because
//! `ae-core` depends on the backends, the backends need the trait, and Cargo rejects dependency
//! cycles.

mod fired;
mod internal_fd;
mod mask;
mod open_fd;
mod overrun;
mod time;

use std::io;
use std::os::fd::{BorrowedFd, RawFd};

pub use fired::{Failure, Fired, FiredQueue};
pub use internal_fd::move_out_of_set;
pub use mask::Mask;
pub use open_fd::is_open;
pub use overrun::TimeoutOverrun;
pub use time::{Time, Wait};

/// A kernel polling interface. `Drop` releases its resources.
///
/// A backend has no access to the loop's tables and never calls user code. Every backend guarantees:
///
/// - Events are level-triggered: every poll reports a ready fd until it stops being ready.
/// - One poll reports an fd at most once. If more fds are ready than one poll returns, later polls
///   report the remainder, so no fd starves.
/// - Hang-up and error are reported as [`Mask::HANGUP`] and [`Mask::ERROR`] if the kernel reports
///   them. The loop then treats every registered direction as ready.
/// - Mask arguments contain only [`Mask::READABLE`] and [`Mask::WRITABLE`].
/// - A call that fails has no effect.
#[doc(alias = "Poller", alias = "Selector")]
pub trait ApiBackend: Sized + 'static {
    /// The name that `EventLoop::api_name` returns.
    const NAME: &'static str;

    /// Creates the backend. Its internal fds are close-on-exec and are passed to [`move_out_of_set`].
    ///
    /// `set_size` is a hint that can be as large as `usize::MAX`, so allocate on demand instead of
    /// up front. The loop's internal fds can exceed `set_size`.
    ///
    /// # Errors
    /// A system call fails, for example because the process has reached its fd limit.
    fn api_create(set_size: usize) -> io::Result<Self>;

    /// Applies a new set size. All fds that the application has registered are below it. The default
    /// implementation does nothing, which suits a backend that allocates on demand.
    ///
    /// # Errors
    /// The backend does not support the size.
    fn api_resize(&mut self, _set_size: usize) -> io::Result<()> {
        Ok(())
    }

    /// Immediately registers the file that `fd` currently refers to for `old | added`. If `old` is not
    /// empty, `fd` may have been closed and reused since it was registered.
    ///
    /// # Errors
    /// The kernel rejects `fd`.
    fn api_add_event(&mut self, fd: RawFd, old: Mask, added: Mask) -> io::Result<Added>;

    /// Stops watching the directions in `removed`, which is a non-empty subset of `old`.
    ///
    /// If no direction remains, the kernel has released `fd` when this returns, so it is safe to close.
    /// In that case the backend discards its state for `fd` even if it returns an error.
    ///
    /// # Errors
    /// The kernel rejects the change, for example because `fd` is already closed.
    fn api_del_event(&mut self, fd: RawFd, old: Mask, removed: Mask) -> io::Result<()>;

    /// Watches `new` instead of `old`. The masks differ, and neither is empty. The default
    /// implementation adds and then deletes; override it if the backend can do both in one step.
    ///
    /// The backend may defer the change to the next poll, and report a failure there with
    /// [`FiredQueue::push_failure`].
    ///
    /// # Errors
    /// The kernel rejects the change.
    fn api_change_event(&mut self, fd: RawFd, old: Mask, new: Mask) -> io::Result<Added> {
        let added = new - old;
        let removed = old - new;
        let combined = old | new;

        if !added.is_empty() && self.api_add_event(fd, old, added)? == Added::AlwaysReady {
            return Ok(Added::AlwaysReady);
        }

        if !removed.is_empty()
            && let Err(error) = self.api_del_event(fd, combined, removed)
        {
            // Roll back, because a call that fails must have no effect.
            if !added.is_empty() {
                _ = self.api_del_event(fd, combined, added);
            }
            return Err(error);
        }
        Ok(Added::Watched)
    }

    /// Waits for events and appends them to `fired`, which is empty on entry.
    ///
    /// Returns before `wait` expires only if it has something to report or a signal interrupted it.
    /// `EINTR` is not an error: it results in an empty poll.
    ///
    /// # Errors
    /// The wait fails with any other error.
    fn api_poll(&mut self, wait: Wait, fired: &mut FiredQueue) -> io::Result<()>;

    /// Submits every change and re-arm that was deferred to the next poll. It is called before a host
    /// loop sleeps on [`api_fd`](Self::api_fd), which would otherwise miss their events. Only failures
    /// are appended to `fired`.
    ///
    /// # Errors
    /// The kernel rejects the entire batch.
    fn api_flush(&mut self, _fired: &mut FiredQueue) -> io::Result<()> {
        Ok(())
    }

    /// Returns an fd that is readable while events are pending, if the interface provides one.
    fn api_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Called in a forked child immediately before `Drop`. The drop must then not modify kernel state
    /// that is shared with the parent, nor close an fd that the child did not inherit.
    fn api_disown(&mut self) {}
}

/// The result of a successful [`ApiBackend::api_add_event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Added {
    /// The backend watches the fd.
    Watched,
    /// The kernel cannot poll this kind of file, such as a regular file or `/dev/null`. The backend
    /// keeps no state for the fd, and the loop reports it as always ready, as poll(2) would.
    AlwaysReady,
}
