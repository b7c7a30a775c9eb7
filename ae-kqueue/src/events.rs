//! Waits for the kernel's events, and merges each fd's events into one readiness mask.

use std::os::fd::RawFd;
use std::time::Duration;

use ae_backend::{FiredQueue, Mask};

use crate::watch::FileKind;
use crate::{Event, Kernel, KqueueOn};

impl<K: Kernel> KqueueOn<K> {
    /// Waits once, and appends the ready fds to `fired`.
    pub(crate) fn poll_once(
        &mut self,
        timeout: Option<Duration>,
        fired: &mut FiredQueue,
    ) -> nix::Result<()> {
        let result = self.collect_ready_fds(timeout, fired);
        fired.ready.retain_mut(|entry| {
            let watch = &mut self.watches[entry.fd as usize];
            entry.mask = watch.take_readiness();
            watch.queue_if_changed(entry.fd, &mut self.changed_fds);
            !entry.mask.is_empty()
        });
        result
    }

    /// Appends the ready fds to `fired` with empty masks, and merges each fd's events into its `Watch`.
    fn collect_ready_fds(
        &mut self,
        mut timeout: Option<Duration>,
        fired: &mut FiredQueue,
    ) -> nix::Result<()> {
        if K::FAULTY_PIPES && !self.full_fifos.is_empty() {
            self.wait_with_full_fifos(timeout, fired)?;
            timeout = Some(Duration::ZERO);
        }
        self.fetch_events(timeout, fired)?;

        // After EOF on a socket's write filter, only a read filter distinguishes a hang-up from a
        // half-close. Such a socket is in `changed_fds`, so a second call adds the filter and fetches its
        // event.
        let is_incomplete = |fd: &RawFd| self.watches[*fd as usize].is_missing_read_filter();
        if self.changed_fds.iter().any(is_incomplete) {
            self.fetch_events(Some(Duration::ZERO), fired)?;
        }
        Ok(())
    }

    fn fetch_events(
        &mut self,
        timeout: Option<Duration>,
        fired: &mut FiredQueue,
    ) -> nix::Result<()> {
        // With a slot for every filter, an fd's two events are never split between polls. With no slots,
        // kevent would not wait.
        let max_events = (2 * self.watched_count).max(1);
        self.submit_changes(0, max_events, timeout)?;

        if self.results.iter().any(Event::is_change_result) {
            self.handle_change_errors(true, fired);

            // Kernels return no events from a call in which a change fails, so call kevent again.
            // libkqueue does return events, which must be recorded first.
            self.record_events(fired);
            self.changes.clear();
            self.results.clear();
            self.call_kevent(max_events, Some(Duration::ZERO))?;
        }
        self.record_events(fired);
        Ok(())
    }

    fn record_events(&mut self, fired: &mut FiredQueue) {
        for index in 0..self.results.len() {
            let event = self.results[index];
            if event.is_change_result() {
                continue;
            }

            let is_eof_unreliable = K::FAULTY_PIPES
                && event.filter == K::WRITE
                && event.flags & Event::EOF != 0
                && self.watches[event.ident].kind == FileKind::Pipe;
            if !is_eof_unreliable {
                self.record_event(&event, fired);
            } else if let Some(verified_event) = self.verify_fifo_eof(event) {
                self.record_event(&verified_event, fired);
            }
        }
    }

    pub(crate) fn record_event(&mut self, event: &Event, fired: &mut FiredQueue) {
        let fd = event.ident as RawFd;
        let watch = &mut self.watches[event.ident];
        if watch.merge_event(Self::get_direction(event), event) {
            fired.push(fd, Mask::NONE);
        }
        watch.queue_if_changed(fd, &mut self.changed_fds);
    }
}
