//! Synchronizes the backend's registrations with the file table.
//!
//! A file's first registration and its last deletion are applied immediately. Every other change is
//! deferred to the next poll, so changes that cancel each other cost no system call.

use std::os::fd::{BorrowedFd, RawFd};
use std::{io, mem};

use ae_backend::{Added, ApiBackend, Failure, FiredQueue, Mask};
use nix::errno::Errno;

use super::table::{FileTable, SlotFlags};
use crate::error::{Error, Result};
use crate::fork::ForkGeneration;

impl<S, B: ApiBackend> FileTable<S, B> {
    pub(super) fn create_backend(set_size: usize, waker_fd: Option<RawFd>) -> Result<B> {
        let mut backend = B::api_create(set_size)
            .map_err(|source| Error::os(format_args!("create the {} backend", B::NAME), source))?;
        if let Some(waker_fd) = waker_fd {
            backend
                .api_add_event(waker_fd, Mask::NONE, Mask::READABLE)
                .map_err(|source| Error::os("watch the loop's wake-up fd", source))?;
        }
        Ok(backend)
    }

    /// Returns `true` in a forked child that still shares the backend with its parent.
    pub(crate) fn is_inherited(&self) -> bool {
        self.fork_generation.is_inherited()
    }

    /// Replaces the inherited backend with a new one. The next poll registers all files with it.
    pub(crate) fn reinit_after_fork(&mut self) -> Result<()> {
        let backend = Self::create_backend(self.set_size, self.waker_fd)?;
        if let Some(mut inherited_backend) = self.backend.replace(backend) {
            inherited_backend.api_disown();
        }
        self.fork_generation = ForkGeneration::current();

        self.always_ready.clear();
        for fd in 0..self.slots.len() as RawFd {
            self.update_slot(fd, |slot| {
                slot.registered = Mask::NONE;
                slot.flags.remove(SlotFlags::ALWAYS_READY);
            });
        }
        Ok(())
    }

    pub(crate) fn backend_fd(&self) -> Option<BorrowedFd<'_>> {
        self.backend.as_ref()?.api_fd()
    }

    /// Performs the fallible steps of a registration, before the table takes ownership of the file.
    /// Returns `None` if `directions` is empty, in which case the backend is not called.
    pub(super) fn prepare_registration(
        &mut self,
        fd: RawFd,
        directions: Mask,
    ) -> Result<Option<Added>> {
        if !usize::try_from(fd).is_ok_and(|fd| fd < self.set_size) {
            return Err(Error::FdOutOfRange { fd, set_size: self.set_size });
        }
        if self.get_by_fd(fd).is_some() || Some(fd) == self.waker_fd {
            return Err(Error::AlreadyRegistered { fd });
        }

        // Register with the kernel first, so that the table never grows for an fd that is not open.
        let added = if directions.is_empty() {
            None
        } else {
            Some(self.add_to_backend(fd, Mask::NONE, directions)?)
        };

        if self.reserve_slot(fd).is_err() {
            if added == Some(Added::Watched) {
                self.remove_from_backend(fd, directions);
            }
            return Err(Error::os(format_args!("grow the file table to fd {fd}"), Errno::ENOMEM));
        }
        Ok(added)
    }

    /// Also used for internal fds, such as pidfds. They have no slot, and their events are passed to
    /// `EventLoop::handle_internal_fd_event`.
    pub(crate) fn add_to_backend(&mut self, fd: RawFd, old: Mask, added: Mask) -> Result<Added> {
        let backend = match &mut self.backend {
            Some(backend) => backend,
            None => self.backend.insert(Self::create_backend(self.set_size, self.waker_fd)?),
        };
        let result = backend.api_add_event(fd, old, added);
        result.map_err(|source| Error::os(format_args!("watch fd {fd}"), source))
    }

    /// Records that the backend has accepted `fd` for the directions in `registered`.
    pub(super) fn record_registration(&mut self, fd: RawFd, registered: Mask, added: Added) {
        let Some(slot) = self.get_by_fd_mut(fd) else { return };
        let was_always_ready = slot.flags.contains(SlotFlags::ALWAYS_READY);
        slot.registered = registered;
        slot.flags.insert(SlotFlags::ACCEPTED);
        slot.flags.set(SlotFlags::ALWAYS_READY, added == Added::AlwaysReady);

        if added == Added::AlwaysReady {
            self.always_ready.insert(fd);
        } else if was_always_ready {
            self.always_ready.remove(&fd);
        }
    }

    /// Immediately removes `fd` from the backend, or from `always_ready`. Its slot remains.
    pub(super) fn deregister_fd(&mut self, fd: RawFd) {
        let Some(slot) = self.get_by_fd_mut(fd) else { return };
        let registered = mem::take(&mut slot.registered);
        if slot.flags.contains(SlotFlags::ALWAYS_READY) {
            slot.flags.remove(SlotFlags::ALWAYS_READY);
            self.always_ready.remove(&fd);
        } else {
            self.remove_from_backend(fd, registered);
        }
    }

    pub(crate) fn remove_from_backend(&mut self, fd: RawFd, registered: Mask) {
        if !registered.is_empty()
            && !self.is_inherited()
            && let Some(backend) = &mut self.backend
        {
            // This fails only if `fd` is already closed, and the backend discards its state even then.
            _ = backend.api_del_event(fd, registered, registered);
        }
    }

    /// Makes the backend submit the changes that it has deferred to its next poll.
    pub(crate) fn flush_backend(&mut self) -> Result<()> {
        let Some(backend) = &mut self.backend else { return Ok(()) };
        let mut fired = FiredQueue::default();
        let result = backend.api_flush(&mut fired);
        for failure in fired.failures {
            self.record_failure(failure);
        }
        result.map_err(|source| Error::os(format_args!("submit changes to {}", B::NAME), source))
    }

    /// Passes each file's net change of interest since the last poll to the backend.
    pub(crate) fn flush_changes(&mut self) {
        if !self.changed_fds.is_empty() {
            self.flush_each_change();
        }
    }

    #[inline(never)]
    fn flush_each_change(&mut self) {
        let mut index = 0;
        while let Some(&fd) = self.changed_fds.get(index) {
            index += 1;
            if let Err(error) = self.flush_change(fd) {
                self.deregister_fd(fd);
                let errno = error.raw_os_error().unwrap_or(libc::EINVAL);
                self.record_failure(Failure { fd, errno });
            }
        }
        self.changed_fds.clear();
    }

    fn flush_change(&mut self, fd: RawFd) -> io::Result<()> {
        let Some(slot) = self.get_by_fd_mut(fd) else { return Ok(()) };
        slot.flags.remove(SlotFlags::CHANGED);

        let old = slot.registered;
        let new = slot.effective_interest();
        if old == new {
            return Ok(());
        }
        if new.is_empty() {
            self.deregister_fd(fd);
            return Ok(());
        }

        let is_always_ready = slot.flags.contains(SlotFlags::ALWAYS_READY);
        let backend = self.backend.as_mut().expect("the backend has accepted the fd before");
        let added = if is_always_ready {
            Added::AlwaysReady
        } else if old.is_empty() {
            backend.api_add_event(fd, old, new)?
        } else {
            backend.api_change_event(fd, old, new)?
        };
        self.record_registration(fd, new, added);
        Ok(())
    }
}

impl<S, B: ApiBackend> Drop for FileTable<S, B> {
    fn drop(&mut self) {
        if self.is_inherited()
            && let Some(backend) = &mut self.backend
        {
            backend.api_disown();
        }
    }
}
