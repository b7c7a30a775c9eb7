//! The io_uring backend of the ae event loop, for 64-bit Linux 5.19 and later.
//!
//! Use it through `ae-core` with the `uring` feature. Elsewhere this crate is empty.
//!
//! Each watched fd has a one-shot poll request, which checks readiness when it is submitted.
//! Resubmitting it with the next wait makes it level-triggered. Only deleting an fd with a pending request
//! needs a separate system call, because the request holds the file open.
#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

mod ring;
mod watches;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ae_backend::{Added, ApiBackend, FiredQueue, Mask, Time, Wait};
use io_uring::opcode;

use ring::Ring;
use watches::{IGNORED_USER_DATA, Watches};

/// Polls with io_uring(7).
///
/// To avoid a system call, a first registration may not check that the fd is open. The next poll then
/// reports a closed fd as a failure.
#[derive(Debug)]
pub struct Uring {
    ring: Ring,
    watches: Watches,
    /// The thread that submitted the pending poll requests. The kernel completes them on that thread.
    submitter_thread_id: u64,
    /// Set in a forked child, which shares the ring with its parent.
    is_disowned: bool,
}

/// Returns an id that no other thread has had. `ThreadId` would allocate on a C program's threads.
#[inline]
fn get_thread_id() -> u64 {
    static NEXT_THREAD_ID: AtomicU64 = AtomicU64::new(0);
    thread_local!(static THREAD_ID: u64 = NEXT_THREAD_ID.fetch_add(1, Ordering::Relaxed));
    THREAD_ID.with(|id| *id)
}

impl Uring {
    /// Processes all completions, including those that overflowed the completion queue.
    #[inline]
    fn reap_completions(&mut self, mut fired: Option<&mut FiredQueue>) -> nix::Result<()> {
        loop {
            for completion in self.ring.completions() {
                self.watches.handle_completion(&completion, fired.as_deref_mut());
            }
            if !self.ring.has_overflowed() {
                return Ok(());
            }
            self.ring.submit()?;
        }
    }

    /// Pushes a poll request for each fd in the arm queue. The caller must submit the last batch.
    #[inline]
    fn arm_queued_fds(&mut self, fired: Option<&mut FiredQueue>) -> nix::Result<()> {
        let mut armed_count = 0;
        let result = self.push_poll_requests(&mut armed_count, fired);
        // After an error, the fds that were not reached stay queued.
        self.watches.arm_queue.drain(..armed_count);
        result
    }

    /// The fallible part of [`Self::arm_queued_fds`]. It increments `armed_count` for each fd it processes.
    #[inline]
    fn push_poll_requests(
        &mut self,
        armed_count: &mut usize,
        mut fired: Option<&mut FiredQueue>,
    ) -> nix::Result<()> {
        for index in 0..self.watches.arm_queue.len() {
            if !self.ring.has_capacity() {
                self.ring.submit()?;
                // A flush cannot report events, so it leaves the completions to make the ring fd readable.
                if fired.is_some() {
                    self.reap_completions(fired.as_deref_mut())?;
                }
            }

            let fd = self.watches.arm_queue[index];
            if self.watches.needs_cancel(fd) {
                self.cancel_poll(fd)?;
            }

            *armed_count += 1;
            if let Some(request) = self.watches.prepare_poll(fd) {
                self.ring.push(&request)?;
            }
        }
        Ok(())
    }

    fn cancel_poll(&mut self, fd: RawFd) -> nix::Result<()> {
        if !self.ring.has_capacity() {
            self.ring.submit()?;
        }
        if let Some(request) = self.watches.prepare_cancel(fd) {
            self.ring.push(&request)?;
        }
        Ok(())
    }

    /// Blocks until the kernel has released the file of every cancelled poll request.
    fn wait_for_cancellations(&mut self) -> nix::Result<()> {
        while self.watches.pending_cancel_count > 0 {
            self.ring.wait(None)?;
            self.reap_completions(None)?;
        }

        if self.submitter_thread_id != get_thread_id() {
            // The submitting thread releases a file just after it posts the completion, under the lock
            // that every submission takes. Submitting a no-op therefore waits for the release.
            self.ring.push(&opcode::Nop::new().build().user_data(IGNORED_USER_DATA))?;
            self.ring.submit()?;
            self.reap_completions(None)?;
        }
        Ok(())
    }

    fn cancel_all_polls(&mut self) -> nix::Result<()> {
        for fd in 0..self.watches.fd_bound() {
            self.cancel_poll(fd)?;
        }
        self.wait_for_cancellations()
    }

    /// Reaps earlier completions without reporting them, so that their fds are polled again. They may be
    /// stale: the application may have read since, and a completion has only the first wake-up's bits.
    #[inline]
    fn discard_stale_completions(&mut self) -> nix::Result<()> {
        // Requests that another thread submitted complete late if that thread is busy or has exited.
        if self.submitter_thread_id != get_thread_id() {
            self.cancel_all_polls()?;
            self.submitter_thread_id = get_thread_id();
        }
        self.reap_completions(None)
    }

    #[inline]
    fn poll_events(&mut self, wait: Wait, fired: &mut FiredQueue) -> nix::Result<()> {
        self.discard_stale_completions()?;
        loop {
            self.arm_queued_fds(Some(fired))?;
            // Reaping between two submissions can queue an fd again without reporting an event.
            if fired.is_empty() && !self.watches.arm_queue.is_empty() {
                continue;
            }

            let timeout = wait.next_timeout();
            if timeout == Some(Duration::ZERO) || !fired.is_empty() {
                self.ring.submit()?;
                return self.reap_completions(Some(fired));
            }

            let deadline = timeout.map_or(Time::MAX, |timeout| Time::now() + timeout);
            self.ring.wait(timeout)?;
            let was_interrupted = !self.ring.has_completions() && Time::now() < deadline;
            self.reap_completions(Some(fired))?;
            if was_interrupted || !fired.is_empty() || wait.is_over() {
                return Ok(());
            }
        }
    }

    fn flush_changes(&mut self) -> nix::Result<()> {
        self.discard_stale_completions()?;

        // Finish the cancellations first, because their completions would make the ring fd readable.
        for index in 0..self.watches.arm_queue.len() {
            let fd = self.watches.arm_queue[index];
            if self.watches.needs_cancel(fd) {
                self.cancel_poll(fd)?;
            }
        }
        self.wait_for_cancellations()?;

        self.arm_queued_fds(None)?;
        self.ring.submit()
    }

    #[inline]
    fn deregister_fd(&mut self, fd: RawFd) -> nix::Result<()> {
        self.watches.set_interest(fd, Mask::NONE);
        if self.watches.is_armed(fd) {
            // If the request has already completed, reaping it avoids the system call to cancel it.
            let reap_result = self.reap_completions(None);
            self.cancel_poll(fd)?;
            reap_result?;
        }
        self.wait_for_cancellations()
    }
}

impl ApiBackend for Uring {
    const NAME: &'static str = "uring";

    fn api_create(set_size: usize) -> io::Result<Self> {
        let ring = Ring::new(set_size)?;
        Ok(Self {
            ring,
            watches: Watches::default(),
            submitter_thread_id: get_thread_id(),
            is_disowned: false,
        })
    }

    #[inline]
    fn api_add_event(&mut self, fd: RawFd, old: Mask, added: Mask) -> io::Result<Added> {
        if !old.is_empty() || !(0..self.watches.fd_bound()).contains(&fd) {
            self.watches.revalidate_fd(fd)?;
        }
        self.watches.set_interest(fd, old | added);
        Ok(Added::Watched)
    }

    #[inline]
    fn api_del_event(&mut self, fd: RawFd, old: Mask, removed: Mask) -> io::Result<()> {
        if old == removed {
            return Ok(self.deregister_fd(fd)?);
        }
        self.watches.set_interest(fd, old - removed);
        Ok(())
    }

    fn api_change_event(&mut self, fd: RawFd, _old: Mask, new: Mask) -> io::Result<Added> {
        self.watches.set_interest(fd, new);
        Ok(Added::Watched)
    }

    #[inline]
    fn api_poll(&mut self, wait: Wait, fired: &mut FiredQueue) -> io::Result<()> {
        Ok(self.poll_events(wait, fired)?)
    }

    fn api_flush(&mut self, _fired: &mut FiredQueue) -> io::Result<()> {
        Ok(self.flush_changes()?)
    }

    fn api_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.ring.as_fd())
    }

    fn api_disown(&mut self) {
        self.is_disowned = true;
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        if !self.is_disowned {
            // If this fails, closing the ring still cancels the poll requests, but asynchronously.
            let _ = self.cancel_all_polls();
        }
    }
}
