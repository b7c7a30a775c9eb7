//! The public API for file events.

mod batch;
mod interest;
mod registration;
mod table;
mod take;

use std::cell::RefCell;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::rc::Rc;

use ae_backend::{ApiBackend, Mask};

use crate::error::{Error, Refused, Result};
use crate::event_loop::EventLoop;
pub(crate) use batch::expand_error_events;
use registration::{AddedHandler, FileKey, IoAndData};
pub use registration::{FileEvent, FileId};
pub(crate) use table::FileTable;
use table::{Slot, SlotFlags};

impl<S, B: ApiBackend> EventLoop<S, B> {
    /// Registers `io`, and calls `handler` in every iteration in which `io` is ready in a direction of
    /// `mask`.
    ///
    /// The loop owns `io` until [`close_file`](Self::close_file) or [`take_file`](Self::take_file),
    /// so it cannot be closed while it is registered. The loop does not set it to non-blocking mode.
    /// If `mask` is empty, the file is initially paused.
    ///
    /// ```
    /// use ae_core::{EventLoop, Mask};
    ///
    /// let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    /// listener.set_nonblocking(true)?;
    /// let mut el = EventLoop::<()>::unbounded()?;
    /// el.create_file_event(listener, Mask::READABLE, |_, _, event| {
    ///     if let Ok((_socket, address)) = event.io.accept() {
    ///         println!("accepted a connection from {address}");
    ///     }
    /// })?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// The fd is not below the set size, is already registered, or is rejected by the kernel. The error
    /// contains `io`.
    #[doc(alias = "register")]
    pub fn create_file_event<T: AsFd + 'static>(
        &mut self,
        io: T,
        mask: Mask,
        handler: impl FnMut(&mut Self, &mut S, FileEvent<'_, T>) + 'static,
    ) -> Result<FileId<T>, Refused<T>> {
        self.create_file_event_with(io, (), mask, handler)
    }

    /// As [`create_file_event`](Self::create_file_event), with `data` that every handler of this file
    /// can borrow, such as its buffers or its TLS session.
    ///
    /// ```
    /// use std::io::Read;
    ///
    /// use ae_core::{EventLoop, Mask};
    ///
    /// let (socket, _peer) = std::os::unix::net::UnixStream::pair()?;
    /// socket.set_nonblocking(true)?;
    /// let mut el = EventLoop::<()>::unbounded()?;
    /// el.create_file_event_with(socket, Vec::new(), Mask::READABLE, |el, _, mut event| {
    ///     if event.io.read_to_end(event.data).is_ok() {
    ///         println!("{} bytes in total", event.data.len());
    ///         el.close_file(event.id);
    ///     }
    /// })?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`create_file_event`](Self::create_file_event).
    pub fn create_file_event_with<T: AsFd + 'static, D: 'static>(
        &mut self,
        io: T,
        data: D,
        mask: Mask,
        handler: impl FnMut(&mut Self, &mut S, FileEvent<'_, T, D>) + 'static,
    ) -> Result<FileId<T, D>, Refused<T, D>> {
        let handler = RefCell::new(handler);
        self.register_file(io, data, mask, true, move |el, state, event| {
            handler.borrow_mut()(el, state, event)
        })
    }

    /// Adds the bits of `mask` to a file's interest, and sets `handler` for those directions.
    ///
    /// If a file is ready in both directions, the read handler runs before the write handler;
    /// [`Mask::BARRIER`] reverses the order. A handler that is set for both directions is called once,
    /// with both bits. The file's initial handler is used for any direction without an added handler.
    ///
    /// # Errors
    /// As [`set_file_events`](Self::set_file_events).
    pub fn add_file_event<T: 'static, D: 'static>(
        &mut self,
        id: FileId<T, D>,
        mask: Mask,
        handler: impl FnMut(&mut Self, &mut S, FileEvent<'_, T, D>) + 'static,
    ) -> Result<()> {
        let handler = RefCell::new(handler);
        self.add_handler(id, mask, true, move |el, state, event| {
            handler.borrow_mut()(el, state, event)
        })
    }

    /// Replaces a file's interest with `mask`, and keeps its handlers. An empty `mask` pauses the file.
    ///
    /// The change is submitted to the kernel before the next poll, so changes that cancel each other
    /// within an iteration cost no system call. If the submission fails, see [`FileEvent::watch_error`].
    ///
    /// # Errors
    /// [`Error::DeadId`] if `id` is stale, or the kernel rejects a file that has been paused since its
    /// registration.
    #[doc(alias = "reregister", alias = "set_interest")]
    pub fn set_file_events<T, D>(&mut self, id: FileId<T, D>, mask: Mask) -> Result<()> {
        let Some(slot) = self.files.get(id.key) else { return Err(Error::DeadId) };
        if !slot.flags.contains(SlotFlags::ACCEPTED) {
            self.register_fd_immediately(id.fd(), mask)?;
        }
        self.files.set_interest(id.fd(), mask);
        Ok(())
    }

    /// Clears the bits of `mask` from a file's interest, and returns `true` if the file exists. Clearing
    /// the write direction also clears the barrier.
    ///
    /// It takes effect immediately, even for undispatched events of this iteration. **It never closes the
    /// file:** the id, the file and the handlers remain until [`close_file`](Self::close_file).
    pub fn delete_file_event<T, D>(&mut self, id: FileId<T, D>, mask: Mask) -> bool {
        let Some(slot) = self.files.get(id.key) else { return false };
        let barrier = if mask.contains(Mask::WRITABLE) { Mask::BARRIER } else { Mask::NONE };
        let remaining = slot.interest - mask - barrier;

        if !remaining.intersects(Mask::BOTH) {
            self.files.deregister_fd(id.fd());
        }
        self.files.set_interest(id.fd(), remaining);
        true
    }

    /// Returns a file's interest, which is empty if the file is paused or `id` is stale.
    #[must_use]
    pub fn get_file_events<T, D>(&self, id: FileId<T, D>) -> Mask {
        self.files.get(id.key).map_or(Mask::NONE, |slot| slot.interest)
    }

    /// Deregisters a file and drops it with its data and handlers. Returns `true` if it existed.
    ///
    /// If the file's handler is running, the drop happens when the handler returns.
    pub fn close_file<T, D>(&mut self, id: FileId<T, D>) -> bool {
        self.files.remove(id.key).is_some()
    }

    /// Returns a reference to a registered file, or `None` if `id` is stale.
    #[must_use]
    pub fn file<T: 'static, D: 'static>(&self, id: FileId<T, D>) -> Option<&T> {
        let slot = self.files.get(id.key)?;
        let io_and_data = slot.file.io_and_data().downcast_ref::<IoAndData<T, D>>()?;
        Some(&io_and_data.io)
    }

    /// Returns references to a registered file and its data, or `None` if `id` is stale or the file's
    /// running handler borrows them.
    #[must_use]
    pub fn file_and_data<T: 'static, D: 'static>(
        &mut self,
        id: FileId<T, D>,
    ) -> Option<(&T, &mut D)> {
        let slot = self.files.get_mut(id.key)?;
        let file = Rc::get_mut(&mut slot.file)?;
        let io_and_data = file.io_and_data_mut().downcast_mut::<IoAndData<T, D>>()?;
        Some((&io_and_data.io, io_and_data.data.get_mut()))
    }

    /// Returns the set size: the exclusive upper bound on the fds that you can register. It does not
    /// apply to the loop's internal fds.
    #[must_use]
    pub fn set_size(&self) -> usize {
        self.files.set_size
    }

    /// Changes the [set size](Self::set_size). It can be called from a callback.
    ///
    /// # Errors
    /// [`Error::ShrinkBelowFd`] if a registered fd, paused or not, is not below `set_size`.
    pub fn resize_set_size(&mut self, set_size: usize) -> Result<()> {
        if let Some(fd) = self.files.find_highest_fd(set_size) {
            return Err(Error::ShrinkBelowFd { fd, set_size });
        }

        if set_size != self.files.set_size {
            self.after_fork()?;
            if let Some(backend) = &mut self.files.backend {
                backend.api_resize(set_size).map_err(|source| {
                    Error::os(format_args!("resize the set to {set_size}"), source)
                })?;
            }
            self.files.set_size = set_size;
        }
        Ok(())
    }

    /// If `is_exclusive`, `handler` is not reentrant, so iterations nested in it do not watch its fd.
    pub(crate) fn register_file<T: AsFd + 'static, D: 'static>(
        &mut self,
        io: T,
        data: D,
        mask: Mask,
        is_exclusive: bool,
        handler: impl Fn(&mut Self, &mut S, FileEvent<'_, T, D>) + 'static,
    ) -> Result<FileId<T, D>, Refused<T, D>> {
        let fd = io.as_fd().as_raw_fd();
        let directions = mask.directions();
        let result =
            self.after_fork().and_then(|()| self.files.prepare_registration(fd, directions));
        let added = match result {
            Ok(added) => added,
            Err(error) => return Err(Refused { error, io, data }),
        };

        let key = FileKey { serial: self.serials.allocate(), fd };
        let slot = Slot {
            file: Rc::new((IoAndData { io, data: RefCell::new(data) }, handler)),
            serial: key.serial,
            interest: mask & (Mask::BOTH | Mask::BARRIER),
            registered: Mask::NONE,
            flags: if is_exclusive { SlotFlags::EXCLUSIVE } else { SlotFlags::empty() },
        };
        self.files.insert(fd, slot);
        if let Some(added) = added {
            self.files.record_registration(fd, directions, added);
        }
        Ok(FileId::new(key))
    }

    pub(crate) fn add_handler<T: 'static, D: 'static>(
        &mut self,
        id: FileId<T, D>,
        mask: Mask,
        is_exclusive: bool,
        handler: impl Fn(&mut Self, &mut S, FileEvent<'_, T, D>) + 'static,
    ) -> Result<()> {
        let interest = self.files.get(id.key).ok_or(Error::DeadId)?.interest | mask;
        if !is_exclusive {
            // A reentrant handler comes from foreign code, which may have closed and reused the fd.
            self.register_fd_immediately(id.fd(), interest)?;
        }
        self.set_file_events(id, interest)?;

        let mut flags = SlotFlags::HAS_ADDED_HANDLER;
        flags.set(SlotFlags::EXCLUSIVE, is_exclusive);
        self.files.update_slot(id.fd(), |slot| slot.flags |= flags);

        let handler: AddedHandler<S, B> = Rc::new(move |el, state, io_and_data, serial, event| {
            let io_and_data = io_and_data
                .downcast_ref::<IoAndData<T, D>>()
                .expect("the type parameters of a FileId match its file");
            io_and_data.with_event(serial, event, |event| handler(el, state, event));
        });

        let index = id.fd() as usize;
        let added_handlers = &mut self.files.added_handlers;
        added_handlers.resize_with(added_handlers.len().max(index + 1), || [None, None]);
        for (entry, direction) in added_handlers[index].iter_mut().zip(Mask::BOTH) {
            if mask.contains(direction) {
                *entry = Some(Rc::clone(&handler));
            }
        }
        Ok(())
    }

    /// Registers `fd` for `mask` and its current directions without waiting for the next poll, so that
    /// the caller receives the error if the kernel rejects it.
    #[cold]
    fn register_fd_immediately(&mut self, fd: RawFd, mask: Mask) -> Result<()> {
        self.after_fork()?;
        let Some(slot) = self.files.get_by_fd(fd) else { return Ok(()) };
        if !mask.intersects(Mask::BOTH) {
            return Ok(());
        }

        let is_always_ready = slot.flags.contains(SlotFlags::ALWAYS_READY);
        let old = if is_always_ready { Mask::NONE } else { slot.registered };
        let new = slot.registered | mask.directions();
        let added = self.files.add_to_backend(fd, old, new)?;
        self.files.record_registration(fd, new, added);
        Ok(())
    }
}
