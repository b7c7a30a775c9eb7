//! The batch of ready fds from one poll, and the dispatch of their handlers.
//!
//! A nested iteration polls again and discards the remainder of the batch that it interrupts. Events are
//! level-triggered, so an fd that is still ready is reported again: no event is lost or duplicated.

use std::collections::HashMap;
use std::mem;
use std::os::fd::RawFd;
use std::rc::Rc;

use ae_backend::{ApiBackend, Fired, FiredQueue, Mask, Wait};

use super::registration::{AddedHandler, FileKey, RawFileEvent};
use super::table::{FileTable, SlotFlags};
use crate::error::{Error, Result};
use crate::event_loop::EventLoop;
use crate::serial::Serial;

const ERROR_EVENTS: Mask = Mask::HANGUP.union(Mask::ERROR);

/// Adds both directions to `ready` if it contains hang-up or error, so that the handler's next read or
/// write returns the cause.
pub(crate) fn expand_error_events(ready: Mask) -> Mask {
    if ready.intersects(ERROR_EVENTS) { ready | Mask::BOTH } else { ready }
}

#[derive(Debug, Default)]
pub(super) struct Batch {
    fired: FiredQueue,
    /// The index of the next event to dispatch.
    next_index: usize,
    /// A file with this serial or a higher one was registered after the poll, so an event for its fd
    /// belongs to an earlier file that had the same fd.
    first_new_serial: u64,
    /// Incremented for each batch, to detect that a handler has run a nested iteration.
    generation: u64,
    /// During a poll, the events of the previous batch that an interruption left undispatched.
    undispatched: Vec<Fired>,
}

impl<S, B: ApiBackend> FileTable<S, B> {
    pub(crate) fn start_batch(&mut self, first_new_serial: u64) {
        let batch = &mut self.batch;
        if batch.next_index < batch.fired.ready.len() {
            batch.undispatched = batch.fired.ready.split_off(batch.next_index);
        }

        batch.fired.ready.clear();
        batch.next_index = 0;
        batch.first_new_serial = first_new_serial;
        batch.generation += 1;
    }

    /// Appends the ready fds to the batch, and returns `true` if the batch is not empty.
    #[inline(always)]
    pub(crate) fn poll(&mut self, wait: Wait) -> Result<bool> {
        let Some(backend) = &mut self.backend else { return Ok(false) };
        let result = backend.api_poll(wait, &mut self.batch.fired);
        result.map_err(|source| Error::os(format_args!("poll with {}", B::NAME), source))?;
        Ok(!self.batch.fired.is_empty())
    }

    /// Records the failures that the poll reported, and appends the files that are always ready.
    pub(crate) fn complete_batch(&mut self) {
        if !self.batch.undispatched.is_empty()
            || !self.always_ready.is_empty()
            || !self.batch.fired.failures.is_empty()
        {
            self.complete_batch_slow();
        }
    }

    #[cold]
    fn complete_batch_slow(&mut self) {
        for failure in mem::take(&mut self.batch.fired.failures) {
            self.record_failure(failure);
        }

        let ready = &mut self.batch.fired.ready;
        ready.extend(self.always_ready.iter().map(|&fd| Fired { fd, mask: Mask::BOTH }));

        if !self.batch.undispatched.is_empty() {
            // Dispatch the remainder of the previous batch first. Otherwise a handler that always
            // panics would starve those fds.
            let index_by_fd: HashMap<RawFd, usize> =
                self.batch.undispatched.drain(..).map(|event| event.fd).zip(0..).collect();
            ready.sort_by_cached_key(|event| {
                index_by_fd.get(&event.fd).copied().unwrap_or(usize::MAX)
            });
        }
    }

    /// Returns the remainder of the batch, up to the first event that is stale or has a bit outside its
    /// file's interest.
    ///
    /// The result is empty if that applies to the current event: its handler may add interest in the
    /// other ready direction, which would then have to be dispatched next.
    pub(crate) fn peek_events(&self) -> impl Iterator<Item = Fired> {
        let matches_interest = |event: &Fired| {
            self.get_by_fd(event.fd).is_some_and(|slot| {
                slot.serial.get() < self.batch.first_new_serial
                    && slot.interest.contains(event.mask)
            })
        };

        let (dispatched, remaining) = self.batch.fired.ready.split_at(self.batch.next_index);
        let can_peek = !remaining.is_empty() && dispatched.last().is_some_and(matches_interest);
        let events = if can_peek { remaining } else { &[] };
        events.iter().copied().take_while(matches_interest)
    }

    pub(crate) fn skip_events(&mut self, count: usize) {
        let batch = &mut self.batch;
        batch.next_index = batch.next_index.saturating_add(count).min(batch.fired.ready.len());
    }

    /// Returns the handler that was added for `direction`, or `None` if the initial handler applies.
    fn get_added_handler(&self, fd: RawFd, direction: Mask) -> Option<&AddedHandler<S, B>> {
        let handlers = self.added_handlers.get(fd as usize)?;
        handlers[usize::from(direction == Mask::WRITABLE)].as_ref()
    }

    /// Returns `true` if both directions of `fd` have the same handler.
    fn has_single_handler(&self, fd: RawFd) -> bool {
        let read_handler = self.get_added_handler(fd, Mask::READABLE);
        let write_handler = self.get_added_handler(fd, Mask::WRITABLE);
        match (read_handler, write_handler) {
            (Some(read_handler), Some(write_handler)) => Rc::ptr_eq(read_handler, write_handler),
            (None, None) => true,
            _ => false,
        }
    }
}

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Returns the number of fds whose handlers were called.
    #[inline(always)]
    pub(crate) fn dispatch_files(&mut self, state: &mut S) -> usize {
        let mut handled_count =
            if self.files.failed_watches.is_empty() { 0 } else { self.dispatch_failures(state) };

        while let Some(&Fired { fd, mask }) =
            self.files.batch.fired.ready.get(self.files.batch.next_index)
        {
            self.files.batch.next_index += 1;
            let first_new_serial = self.files.batch.first_new_serial;
            let slot = self.files.get_by_fd(fd).filter(|slot| slot.serial.get() < first_new_serial);
            let Some(slot) = slot else {
                self.handle_internal_fd_event(fd);
                continue;
            };

            let serial = slot.serial;
            // Fast path: the file has one handler, and every bit of the event is in its interest.
            if !slot.flags.contains(SlotFlags::HAS_ADDED_HANDLER) && slot.interest.contains(mask) {
                let file = Rc::clone(&slot.file);
                self.files.running_file = Some(FileKey { serial, fd });
                file.call_handler(self, state, serial, RawFileEvent { fd, ready: mask, errno: 0 });
                handled_count += 1;
            } else {
                handled_count += usize::from(self.dispatch_each_direction(state, serial, fd, mask));
            }
        }

        self.files.running_file = None;
        self.recorder.record_file_events(handled_count);
        handled_count
    }

    /// Returns `true` if it called a handler.
    #[inline(never)]
    fn dispatch_each_direction(
        &mut self,
        state: &mut S,
        serial: Serial,
        fd: RawFd,
        ready: Mask,
    ) -> bool {
        let key = FileKey { serial, fd };
        let ready = expand_error_events(ready);
        let batch_generation = self.files.batch.generation;
        let has_barrier =
            self.files.get(key).is_some_and(|slot| slot.interest.contains(Mask::BARRIER));
        let directions = if has_barrier {
            [Mask::WRITABLE, Mask::READABLE]
        } else {
            [Mask::READABLE, Mask::WRITABLE]
        };

        let mut has_called_handler = false;
        for direction in directions {
            // Look up the slot each time, because the first handler may have changed or removed it.
            let Some(slot) = self.files.get(key) else { break };
            let ready_directions = ready & slot.interest.directions();
            if !ready_directions.contains(direction) {
                continue;
            }

            // A nested iteration has already dispatched both directions of a reentrant file.
            if self.files.batch.generation != batch_generation
                && !slot.flags.contains(SlotFlags::EXCLUSIVE)
            {
                break;
            }

            let is_single_call = !has_called_handler && self.files.has_single_handler(fd);
            let call_directions = if is_single_call { ready_directions } else { direction };
            let event =
                RawFileEvent { fd, ready: (ready & ERROR_EVENTS) | call_directions, errno: 0 };
            self.call_file_handler(state, key, direction, event);
            has_called_handler = true;
            if is_single_call {
                break;
            }
        }
        has_called_handler
    }

    fn call_file_handler(
        &mut self,
        state: &mut S,
        key: FileKey,
        direction: Mask,
        event: RawFileEvent,
    ) {
        let Some(slot) = self.files.get(key) else { return };
        let file = Rc::clone(&slot.file);
        let added_handler = self.files.get_added_handler(key.fd, direction).cloned();

        self.files.running_file = Some(key);
        match added_handler {
            Some(handler) => handler(self, state, file.io_and_data(), key.serial, event),
            None => file.call_handler(self, state, key.serial, event),
        }
    }

    /// Reports each failed watch to its handler, and returns the number of handlers called.
    #[cold]
    fn dispatch_failures(&mut self, state: &mut S) -> usize {
        let mut handled_count = 0;
        while let Some(index) = self.files.find_next_failure()
            && let Some(failure) = self.files.failed_watches.remove(index)
        {
            let interest = failure.interest.directions();
            let direction = if interest == Mask::WRITABLE { interest } else { Mask::READABLE };
            let event = RawFileEvent {
                fd: failure.key.fd,
                ready: interest | Mask::ERROR,
                errno: failure.errno as u16,
            };

            handled_count += usize::from(self.files.get(failure.key).is_some());
            self.call_file_handler(state, failure.key, direction, event);
        }
        handled_count
    }
}
