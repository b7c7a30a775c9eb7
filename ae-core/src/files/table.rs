//! The table of registered files and their interest, indexed by fd.

use std::collections::{BTreeSet, TryReserveError, VecDeque};
use std::os::fd::RawFd;
use std::rc::Rc;

use ae_backend::{ApiBackend, Failure, Mask};

use super::batch::Batch;
use super::registration::{AddedHandler, FileKey, Registration};
use super::take::PendingTake;
use crate::error::Result;
use crate::fork::ForkGeneration;
use crate::serial::Serial;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default)]
    pub(super) struct SlotFlags: u8 {
        /// The fd is in `FileTable::changed_fds`.
        const CHANGED = 1;
        /// The backend has accepted this file once, so later changes can be deferred to the poll.
        const ACCEPTED = 2;
        /// The fd is in `FileTable::always_ready`, and is not registered with the backend.
        const ALWAYS_READY = 4;
        /// The file's handler is running a nested iteration.
        const SUSPENDED = 8;
        /// The file has a handler that is not reentrant.
        const EXCLUSIVE = 16;
        /// The file has a handler in `FileTable::added_handlers`.
        const HAS_ADDED_HANDLER = 32;
    }
}

/// The read handler and the write handler, if they were added after the file was registered.
type AddedHandlers<S, B> = [Option<AddedHandler<S, B>>; 2];

pub(super) struct Slot<S, B: ApiBackend> {
    pub(super) file: Rc<dyn Registration<S, B>>,
    pub(super) serial: Serial,
    /// The mask that the application set: directions and barrier.
    pub(super) interest: Mask,
    /// The directions that are registered with the backend.
    pub(super) registered: Mask,
    pub(super) flags: SlotFlags,
}

impl<S, B: ApiBackend> Slot<S, B> {
    /// Returns the directions that the backend should watch.
    pub(super) fn effective_interest(&self) -> Mask {
        if self.flags.contains(SlotFlags::SUSPENDED) {
            Mask::NONE
        } else {
            self.interest.directions()
        }
    }

    fn is_watched(&self) -> bool {
        !self.effective_interest().is_empty()
    }
}

/// A backend failure that has not been reported to the file's handler yet.
#[derive(Clone, Copy, Debug)]
pub(super) struct FailedWatch {
    pub(super) key: FileKey,
    pub(super) interest: Mask,
    pub(super) errno: i32,
}

pub(crate) struct FileTable<S, B: ApiBackend> {
    // Declared first, so that the kernel releases the files before they are closed.
    // A simulated loop has none until it watches a file, so that a simulation can have thousands of loops.
    pub(super) backend: Option<B>,
    pub(super) fork_generation: ForkGeneration,
    pub(super) set_size: usize,
    pub(super) waker_fd: Option<RawFd>,
    pub(super) slots: Vec<Option<Slot<S, B>>>,
    /// Indexed by fd, up to the highest fd that has had an added handler. Separate from `slots`,
    /// because most applications add none.
    pub(super) added_handlers: Vec<AddedHandlers<S, B>>,
    file_count: usize,
    /// The number of files whose effective interest is not empty.
    watched_count: usize,
    /// The fds whose effective interest may differ from `Slot::registered`. Some may have been closed.
    pub(super) changed_fds: Vec<RawFd>,
    pub(super) always_ready: BTreeSet<RawFd>,
    pub(super) failed_watches: VecDeque<FailedWatch>,
    pub(super) pending_takes: VecDeque<PendingTake<S, B>>,
    pub(super) batch: Batch,
    /// The file whose handler is the innermost running callback.
    pub(super) running_file: Option<FileKey>,
}

impl<S, B: ApiBackend> FileTable<S, B> {
    pub(crate) fn new(set_size: usize, waker_fd: Option<RawFd>) -> Result<Self> {
        let backend = match waker_fd {
            Some(_) => Some(Self::create_backend(set_size, waker_fd)?),
            None => None,
        };
        Ok(Self {
            fork_generation: ForkGeneration::current(),
            backend,
            set_size,
            waker_fd,
            slots: Vec::new(),
            added_handlers: Vec::new(),
            file_count: 0,
            watched_count: 0,
            changed_fds: Vec::new(),
            always_ready: BTreeSet::new(),
            failed_watches: VecDeque::new(),
            pending_takes: VecDeque::new(),
            batch: Batch::default(),
            running_file: None,
        })
    }

    pub(crate) fn count(&self) -> usize {
        self.file_count
    }

    pub(crate) fn has_watches(&self) -> bool {
        self.watched_count > 0 || self.has_event_without_poll()
    }

    /// Returns the highest registered fd, if it is at least `min_fd`.
    pub(super) fn find_highest_fd(&self, min_fd: usize) -> Option<RawFd> {
        let offset = self.slots.get(min_fd..)?.iter().rposition(Option::is_some)?;
        Some((min_fd + offset) as RawFd)
    }

    pub(super) fn get_by_fd(&self, fd: RawFd) -> Option<&Slot<S, B>> {
        self.slots.get(fd as usize)?.as_ref()
    }

    pub(super) fn get_by_fd_mut(&mut self, fd: RawFd) -> Option<&mut Slot<S, B>> {
        self.slots.get_mut(fd as usize)?.as_mut()
    }

    pub(super) fn get(&self, FileKey { serial, fd }: FileKey) -> Option<&Slot<S, B>> {
        self.get_by_fd(fd).filter(|slot| slot.serial == serial)
    }

    pub(super) fn get_mut(&mut self, FileKey { serial, fd }: FileKey) -> Option<&mut Slot<S, B>> {
        self.get_by_fd_mut(fd).filter(|slot| slot.serial == serial)
    }

    pub(super) fn reserve_slot(&mut self, fd: RawFd) -> Result<(), TryReserveError> {
        let required_len = fd as usize + 1;
        if required_len > self.slots.len() {
            if required_len > self.slots.capacity() {
                // Grow by 1/16 instead of doubling: unused slots add to the memory per idle connection.
                let capacity = required_len + required_len / 16;
                self.slots.try_reserve_exact(capacity - self.slots.len())?;
            }
            self.slots.resize_with(required_len, || None);
        }
        Ok(())
    }

    /// Fills the vacant slot that [`Self::reserve_slot`] has allocated for `fd`.
    pub(super) fn insert(&mut self, fd: RawFd, slot: Slot<S, B>) {
        self.file_count += 1;
        self.watched_count += usize::from(slot.is_watched());
        self.slots[fd as usize] = Some(slot);
    }

    pub(super) fn remove(&mut self, key: FileKey) -> Option<Slot<S, B>> {
        self.get(key)?;
        self.deregister_fd(key.fd);

        let slot = self.slots[key.fd as usize].take()?;
        if slot.flags.contains(SlotFlags::HAS_ADDED_HANDLER) {
            self.added_handlers[key.fd as usize] = [None, None];
        }
        self.file_count -= 1;
        self.watched_count -= usize::from(slot.is_watched());
        Some(slot)
    }

    /// Sets the interest of `fd`. The change is passed to the backend before the next poll.
    pub(super) fn set_interest(&mut self, fd: RawFd, interest: Mask) {
        self.update_slot(fd, |slot| slot.interest = interest & (Mask::BOTH | Mask::BARRIER));
    }

    /// Applies `update` to the slot of `fd`, and keeps `watched_count` and `changed_fds` consistent.
    pub(super) fn update_slot(&mut self, fd: RawFd, update: impl FnOnce(&mut Slot<S, B>)) {
        let Some(Some(slot)) = self.slots.get_mut(fd as usize) else { return };
        let was_watched = slot.is_watched();
        update(slot);
        self.watched_count += usize::from(slot.is_watched());
        self.watched_count -= usize::from(was_watched);

        if !slot.flags.contains(SlotFlags::CHANGED) && slot.effective_interest() != slot.registered
        {
            slot.flags.insert(SlotFlags::CHANGED);
            self.changed_fds.push(fd);
        }
    }

    /// Excludes the file whose handler is starting a nested iteration from that iteration.
    pub(crate) fn suspend_running_file(&mut self) -> Option<FileKey> {
        let key = self.running_file.take()?;
        self.set_suspended(key, true);
        Some(key)
    }

    /// Undoes [`Self::suspend_running_file`], which returned `suspended_file`.
    pub(crate) fn resume_file(&mut self, suspended_file: Option<FileKey>) {
        if let Some(key) = suspended_file {
            self.set_suspended(key, false);
        }
        self.running_file = suspended_file;
    }

    #[cold]
    fn set_suspended(&mut self, key: FileKey, is_suspended: bool) {
        if self.get(key).is_some_and(|slot| slot.flags.contains(SlotFlags::EXCLUSIVE)) {
            self.update_slot(key.fd, |slot| slot.flags.set(SlotFlags::SUSPENDED, is_suspended));
        }
    }

    /// Pauses a file that the backend has stopped watching, and queues a notification for its handler.
    #[cold]
    pub(super) fn record_failure(&mut self, Failure { fd, errno }: Failure) {
        let Some(slot) = self.get_by_fd_mut(fd) else { return };
        slot.registered = Mask::NONE;

        let key = FileKey { serial: slot.serial, fd };
        let failure = FailedWatch { key, interest: slot.interest, errno };
        self.failed_watches.push_back(failure);
        self.set_interest(fd, Mask::NONE);
    }

    /// Returns the index in `failed_watches` of the first failure whose file is not suspended.
    #[cold]
    pub(super) fn find_next_failure(&self) -> Option<usize> {
        let is_suspended =
            |key| self.get(key).is_some_and(|slot| slot.flags.contains(SlotFlags::SUSPENDED));
        self.failed_watches.iter().position(|failure| !is_suspended(failure.key))
    }

    pub(crate) fn has_event_without_poll(&self) -> bool {
        !self.always_ready.is_empty()
            || (!self.failed_watches.is_empty() && self.find_next_failure().is_some())
    }
}
