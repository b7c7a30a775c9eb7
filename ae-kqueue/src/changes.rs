//! Synchronizes the kernel's filters with the loop's interest.

use std::mem;
use std::os::fd::{AsFd, RawFd};
use std::time::Duration;

use ae_backend::{Added, FiredQueue, Mask, is_open};
use nix::errno::Errno;

use crate::watch::{FileKind, Watch};
use crate::{Event, Kernel, KqueueOn};

/// The result of a change for each direction.
type ChangeResults = [(Mask, nix::Result<()>); 2];

impl<K: Kernel> KqueueOn<K> {
    fn build_changes(fd: RawFd, directions: Mask, flags: u32) -> impl Iterator<Item = Event> {
        directions.iter().map(move |direction| Event {
            ident: fd as usize,
            filter: if direction == Mask::READABLE { K::READ } else { K::WRITE },
            flags,
            ..Event::default()
        })
    }

    pub(crate) fn get_direction(event: &Event) -> Mask {
        if event.filter == K::READ { Mask::READABLE } else { Mask::WRITABLE }
    }

    /// Immediately adds or deletes the filters of `fd` for `directions`, in one system call.
    fn apply_change(
        &mut self,
        fd: RawFd,
        directions: Mask,
        action: u32,
    ) -> nix::Result<ChangeResults> {
        let mut change_results = [(Mask::READABLE, Ok(())), (Mask::WRITABLE, Ok(()))];
        if directions.is_empty() {
            return Ok(change_results);
        }

        // `EV_RECEIPT` produces one result per change, and no events. Each result needs a slot in the
        // event list, or the kernel may skip the later changes.
        self.changes.clear();
        self.changes.extend(Self::build_changes(fd, directions, action | Event::RECEIPT));
        let start = self.results.len();
        self.call_kevent(self.changes.len(), Some(Duration::ZERO))?;

        for receipt in self.results.drain(start..) {
            if let Some(errno) = receipt.change_error() {
                change_results[usize::from(receipt.filter != K::READ)].1 = Err(errno);
            }
        }
        Ok(change_results)
    }

    pub(crate) fn call_kevent(
        &mut self,
        max_results: usize,
        timeout: Option<Duration>,
    ) -> nix::Result<()> {
        let queue = self.queue.as_ref().ok_or(Errno::EBADF)?.as_fd();
        self.kernel.kevent(queue, &self.changes, &mut self.results, max_results, timeout)
    }

    pub(crate) fn set_interest(&mut self, fd: RawFd, interest: Mask) {
        let watch = &mut self.watches[fd as usize];
        self.watched_count -= usize::from(!watch.interest.is_empty());
        self.watched_count += usize::from(!interest.is_empty());

        watch.interest = interest;
        watch.is_full_fifo &= interest.contains(Mask::WRITABLE);
        watch.queue_if_changed(fd, &mut self.changed_fds);
    }

    /// Immediately registers the file that `fd` currently refers to for `interest`.
    pub(crate) fn register_fd(&mut self, fd: RawFd, interest: Mask) -> nix::Result<Added> {
        let kind = FileKind::from_fd::<K>(fd)?;
        if self.watches.len() <= fd as usize {
            self.watches.resize(fd as usize + 1, Watch::default());
        }
        if kind == FileKind::RegularOrDirectory {
            let _ = self.deregister_fd(fd);
            return Ok(Added::AlwaysReady);
        }

        let old_watch = self.watches[fd as usize];
        let mut watch = Watch::new::<K>(kind, interest);
        let filters = watch.required_filters();
        watch.registered = filters;
        for (direction, result) in self.apply_change(fd, filters, Event::ADD)? {
            let Err(errno) = result else { continue };
            if kind.is_broken_pipe::<K>(fd, direction, errno) {
                // The next poll retries the add, gets the same error, and reports the hang-up.
                watch.registered -= direction;
                let _ = self.apply_change(fd, direction, Event::DELETE);
                continue;
            }

            let _ = self.apply_change(fd, filters - old_watch.registered, Event::DELETE);
            if !kind.is_unpollable(errno) {
                return Err(errno);
            }
            let _ = self.deregister_fd(fd);
            return Ok(Added::AlwaysReady);
        }

        // Delete obsolete filters here instead of in the next poll. If `fd` has been reused, the deletion
        // fails, which a poll would interpret as a closed fd.
        let _ = self.apply_change(fd, old_watch.registered - filters, Event::DELETE);

        watch.interest = old_watch.interest;
        watch.is_queued = old_watch.is_queued;
        self.watches[fd as usize] = watch;
        self.set_interest(fd, interest);
        Ok(Added::Watched)
    }

    pub(crate) fn deregister_fd(&mut self, fd: RawFd) -> nix::Result<()> {
        let registered = mem::take(&mut self.watches[fd as usize].registered);
        self.set_interest(fd, Mask::NONE);

        for (_, result) in self.apply_change(fd, registered, Event::DELETE)? {
            result?;
        }
        Ok(())
    }

    fn report_failure(&mut self, fd: RawFd, errno: Errno, fired: &mut FiredQueue) {
        // The kernel has probably removed the other filter too. Only the first error is reported.
        let _ = self.deregister_fd(fd);
        fired.push_failure(fd, errno as i32);
    }

    /// Submits the pending changes with `flags`. The event list has one slot per change, and at least
    /// `max_events` slots.
    pub(crate) fn submit_changes(
        &mut self,
        flags: u32,
        max_events: usize,
        timeout: Option<Duration>,
    ) -> nix::Result<()> {
        self.changes.clear();
        self.results.clear();
        for &fd in &self.changed_fds {
            let watch = &self.watches[fd as usize];
            let added = watch.required_filters() - watch.registered;
            let removed = watch.registered - watch.required_filters();
            self.changes.extend(Self::build_changes(fd, added, Event::ADD | flags));
            self.changes.extend(Self::build_changes(fd, removed, Event::DELETE | flags));
        }

        let result = match self.changes.len().max(max_events) {
            0 => Ok(()),
            max_results => self.call_kevent(max_results, timeout),
        };

        // A signal can interrupt only the wait, which starts after the changes have been applied.
        if let Ok(()) | Err(Errno::EINTR) = result {
            for fd in self.changed_fds.drain(..) {
                let watch = &mut self.watches[fd as usize];
                watch.registered = watch.required_filters();
                watch.is_queued = false;
            }
        }
        result
    }

    /// Submits the pending changes without collecting events.
    pub(crate) fn flush_changes(
        &mut self,
        is_polling: bool,
        fired: &mut FiredQueue,
    ) -> nix::Result<()> {
        self.submit_changes(Event::RECEIPT, 0, Some(Duration::ZERO))?;
        self.handle_change_errors(is_polling, fired);
        Ok(())
    }

    /// Handles the failed changes in `results`. A file that rejects a filter because it has hung up is
    /// reported as ready if `is_polling`. Otherwise it is reported as a failure, because it cannot make the
    /// kqueue fd readable.
    #[cold]
    pub(crate) fn handle_change_errors(&mut self, is_polling: bool, fired: &mut FiredQueue) {
        for index in 0..self.results.len() {
            let result = self.results[index];
            let fd = result.ident as RawFd;
            let direction = Self::get_direction(&result);
            let watch = self.watches[result.ident];
            let Some(errno) = result.change_error() else { continue };
            if watch.interest.is_empty() {
                continue;
            }

            // The BSDs overwrite the action flags, so only `registered` distinguishes an add from a delete.
            if !watch.registered.contains(direction) {
                // A delete fails only if closing the fd has removed the filter. The errno varies by system.
                self.report_failure(fd, Errno::EBADF, fired);
                continue;
            }

            let is_broken_pipe = watch.kind.is_broken_pipe::<K>(fd, direction, errno);
            let errno = if is_broken_pipe { Errno::EPIPE } else { errno };
            if is_polling && (is_broken_pipe || (watch.was_filter_dropped && is_open(fd))) {
                // Old versions of macOS keep a filter whose add has failed.
                let _ = self.apply_change(fd, direction, Event::DELETE);

                // Record it as a filter that the kernel has dropped. The next poll then adds it again and
                // gets the same error, which keeps the hang-up level-triggered.
                let flags = Event::EOF | Event::ONESHOT;
                self.record_event(&Event { flags, fflags: errno as u32, ..result }, fired);
            } else {
                self.report_failure(fd, errno, fired);
            }
        }
    }
}
