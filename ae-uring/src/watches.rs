//! The backend's state for each fd, and the effect of a completion on it.
//!
//! An fd with non-empty interest is armed, queued to be armed, or both. Only an fd that is not queued is
//! reported, and reporting queues it, so one `api_poll` never reports an fd twice.

use std::mem;
use std::os::fd::RawFd;

use ae_backend::{FiredQueue, Mask, is_open};
use io_uring::{cqueue, opcode, squeue, types};
use nix::errno::Errno;

/// The `user_data` of requests whose completion is ignored. It encodes no valid fd.
pub(crate) const IGNORED_USER_DATA: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, Default)]
struct Watch {
    /// Distinguishes the completions of the current poll request from those of cancelled ones.
    generation: u32,
    /// The directions that the loop has requested.
    interest: Mask,
    /// The directions of the current poll request. It is empty after completion or cancellation.
    armed: Mask,
    /// Whether the fd is in `Watches::arm_queue`.
    is_queued: bool,
    /// The current poll request must be replaced even if its mask is correct: the fd may have been reused,
    /// or the request is multishot and has reported an event.
    is_stale: bool,
    /// The last poll request completed because of a half-close that is outside the interest.
    is_half_closed: bool,
}

impl Watch {
    fn user_data(&self, fd: RawFd) -> u64 {
        (u64::from(self.generation) << 32) | fd as u64
    }
}

#[derive(Debug, Default)]
pub(crate) struct Watches {
    by_fd: Vec<Watch>,
    /// The fds that may need a new poll request.
    pub(crate) arm_queue: Vec<RawFd>,
    /// The number of cancelled poll requests that have not completed, and so still hold their files open.
    pub(crate) pending_cancel_count: usize,
}

impl Watches {
    /// Returns the highest fd that has ever been watched, plus one.
    #[inline]
    pub(crate) fn fd_bound(&self) -> RawFd {
        self.by_fd.len() as RawFd
    }

    /// Checks that `fd` is open, grows the table for it, and marks its poll request as stale.
    pub(crate) fn revalidate_fd(&mut self, fd: RawFd) -> nix::Result<()> {
        if !is_open(fd) {
            return Err(Errno::EBADF);
        }

        if fd >= self.fd_bound() {
            self.by_fd.resize(fd as usize + 1, Watch::default());
        }
        self.by_fd[fd as usize].is_stale = true;
        Ok(())
    }

    #[inline]
    pub(crate) fn set_interest(&mut self, fd: RawFd, interest: Mask) {
        self.by_fd[fd as usize].interest = interest;
        if !interest.is_empty() {
            self.enqueue_fd(fd);
        }
    }

    #[inline]
    fn enqueue_fd(&mut self, fd: RawFd) {
        let was_queued = mem::replace(&mut self.by_fd[fd as usize].is_queued, true);
        if !was_queued {
            self.arm_queue.push(fd);
        }
    }

    #[inline]
    pub(crate) fn is_armed(&self, fd: RawFd) -> bool {
        !self.by_fd[fd as usize].armed.is_empty()
    }

    /// Disarms `fd`, and returns the request that cancels its poll request, if it has one.
    pub(crate) fn prepare_cancel(&mut self, fd: RawFd) -> Option<squeue::Entry> {
        let watch = &mut self.by_fd[fd as usize];
        if mem::take(&mut watch.armed).is_empty() {
            return None;
        }

        self.pending_cancel_count += 1;
        // `POLL_REMOVE` would fail for a poll request that is concurrently being woken.
        let request =
            opcode::AsyncCancel::new(watch.user_data(fd)).build().user_data(IGNORED_USER_DATA);
        watch.generation = watch.generation.wrapping_add(1);

        let interest = watch.interest;
        self.set_interest(fd, interest);
        Some(request)
    }

    /// Returns `true` if the queued `fd` has a poll request that must be cancelled before it is rearmed.
    #[inline]
    pub(crate) fn needs_cancel(&self, fd: RawFd) -> bool {
        let watch = &self.by_fd[fd as usize];
        self.is_armed(fd) && (watch.is_stale || watch.armed != watch.interest)
    }

    /// Marks `fd` as dequeued, and returns a poll request for it if it needs one.
    #[inline]
    pub(crate) fn prepare_poll(&mut self, fd: RawFd) -> Option<squeue::Entry> {
        let watch = &mut self.by_fd[fd as usize];
        watch.is_queued = false;
        watch.is_stale = false;
        if watch.armed == watch.interest {
            return None;
        }
        watch.armed = watch.interest;

        // After a half-close, every one-shot request would complete immediately. A multishot request
        // reports the half-close once, and then waits for the next change.
        let is_multishot = mem::take(&mut watch.is_half_closed);
        let events = watch.interest.to_poll_events() as u32;
        let request = opcode::PollAdd::new(types::Fd(fd), events).multi(is_multishot);
        Some(request.build().user_data(watch.user_data(fd)))
    }

    /// Processes `completion`. If `fired` is `None`, the fd is only queued for a new poll request, which
    /// checks its readiness again.
    #[inline]
    pub(crate) fn handle_completion(
        &mut self,
        completion: &cqueue::Entry,
        fired: Option<&mut FiredQueue>,
    ) {
        let user_data = completion.user_data();
        if user_data == IGNORED_USER_DATA {
            return;
        }

        let fd = user_data as RawFd;
        let is_last = !cqueue::more(completion.flags());
        let watch = &mut self.by_fd[fd as usize];
        if user_data != watch.user_data(fd) {
            self.pending_cancel_count -= usize::from(is_last);
            return;
        }

        let result = completion.result();
        let ready = Mask::from_poll_events(result.max(0) as libc::c_short);
        if is_last {
            watch.armed = Mask::NONE;
            watch.is_half_closed = result >= 0 && ready.is_empty();
        } else if ready.is_empty() {
            return;
        } else {
            // A multishot request is edge-triggered, so after an event a one-shot request must replace it.
            watch.is_stale = true;
        }

        match fired {
            Some(fired) if !watch.is_queued && !ready.is_empty() => fired.push(fd, ready),
            // `ECANCELED` is not a failure: the kernel cancels a request when its submitting thread exits.
            Some(fired) if !watch.is_queued && result < 0 && result != -libc::ECANCELED => {
                watch.interest = Mask::NONE;
                fired.push_failure(fd, -result);
            }
            _ => {}
        }
        self.enqueue_fd(fd);
    }
}
