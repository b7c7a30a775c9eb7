//! A workaround for NetBSD's write filter on FIFOs, which always reports EOF, even if the FIFO is full.
//!
//! poll(2) reports the correct state, so it verifies each such event. While a FIFO is full, poll(2)
//! replaces its write filter, and waits on both the FIFO and the kqueue fd.

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use ae_backend::FiredQueue;
use libc::{POLLIN, POLLOUT, c_int, pollfd};
use nix::errno::Errno;

use crate::{Event, Kernel, KqueueOn};

fn poll(entries: &mut [pollfd], timeout: Option<Duration>) -> nix::Result<c_int> {
    // Round up, so that the last millisecond is not spent in a busy loop.
    let millis = timeout.map_or(-1, |timeout| {
        c_int::try_from(timeout.as_nanos().div_ceil(1_000_000)).unwrap_or(c_int::MAX)
    });

    // SAFETY: the pointer and the count describe `entries`. nix's wrapper cannot take a closed fd.
    Errno::result(unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as _, millis) })
}

impl<K: Kernel> KqueueOn<K> {
    /// Verifies the EOF flag of a write filter's `event`, and returns the corrected event. Returns `None`
    /// if the FIFO is full and has not hung up.
    pub(crate) fn verify_fifo_eof(&mut self, mut event: Event) -> Option<Event> {
        let fd = event.ident as RawFd;
        let mut entries = [pollfd { fd, events: POLLOUT, revents: 0 }];
        if poll(&mut entries, Some(Duration::ZERO)) == Ok(0) {
            let watch = &mut self.watches[event.ident];
            if !watch.is_full_fifo {
                watch.is_full_fifo = true;
                watch.queue_if_changed(fd, &mut self.changed_fds);
                self.full_fifos.push(entries[0]);
            }
            return None;
        }

        if entries[0].revents & !POLLOUT == 0 {
            event.flags &= !Event::EOF;
        }
        Some(event)
    }

    /// Waits until the kqueue has events or a full FIFO is ready, and restores the ready FIFOs' filters.
    pub(crate) fn wait_with_full_fifos(
        &mut self,
        timeout: Option<Duration>,
        fired: &mut FiredQueue,
    ) -> nix::Result<()> {
        self.flush_changes(true, fired)?;
        let queue_fd = self.queue.as_ref().ok_or(Errno::EBADF)?.as_raw_fd();
        self.full_fifos.retain(|entry| self.watches[entry.fd as usize].is_full_fifo);

        self.full_fifos.push(pollfd { fd: queue_fd, events: POLLIN, revents: 0 });
        let timeout = if fired.is_empty() { timeout } else { Some(Duration::ZERO) };
        let result = poll(&mut self.full_fifos, timeout);
        self.full_fifos.pop();
        result?;

        self.restore_fifo_filters(|entry| entry.revents != 0);
        Ok(())
    }

    /// Restores the write filter of each full FIFO that matches `predicate`.
    pub(crate) fn restore_fifo_filters(&mut self, predicate: impl Fn(&pollfd) -> bool) {
        for entry in self.full_fifos.extract_if(.., |entry| predicate(entry)) {
            let watch = &mut self.watches[entry.fd as usize];
            watch.is_full_fifo = false;
            watch.queue_if_changed(entry.fd, &mut self.changed_fds);
        }
    }
}
