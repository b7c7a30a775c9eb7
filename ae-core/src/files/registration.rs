//! A registered file with its data and handlers, type-erased for storage in the file table.
//!
//! A slot holds the registration in an `Rc`, which dispatch clones. The file that a handler borrows
//! therefore stays alive if the handler closes it or panics.

use std::any::Any;
use std::cell::RefCell;
use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::os::fd::RawFd;
use std::rc::Rc;
use std::{fmt, io};

use ae_backend::{ApiBackend, Mask};

use crate::event_loop::EventLoop;
use crate::serial::Serial;

/// A [`FileId`] without its type parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(Rust, packed(4))]
pub(crate) struct FileKey {
    pub(super) serial: Serial,
    pub(super) fd: RawFd,
}

/// An invariant marker that does not own a `T`, so an id is `Send` and `Copy` for any `T`.
type Invariant<T> = PhantomData<fn(T) -> T>;

/// Identifies a registered `T` with data `D`. The id is stale once the file is closed or taken, even if a
/// new file reuses the fd. A stale id, or an id from another loop, has no effect.
pub struct FileId<T, D = ()> {
    pub(super) key: FileKey,
    types: Invariant<(T, D)>,
}

impl<T, D> FileId<T, D> {
    pub(super) fn new(key: FileKey) -> Self {
        Self { key, types: PhantomData }
    }

    /// Returns the fd that the file was registered with, which you can use as a dense table index.
    #[must_use]
    pub fn fd(self) -> RawFd {
        self.key.fd
    }
}

// Implemented manually, because deriving would add the same bounds to `T` and `D`.
impl<T, D> Copy for FileId<T, D> {}

impl<T, D> Clone for FileId<T, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, D> Eq for FileId<T, D> {}

impl<T, D> PartialEq for FileId<T, D> {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl<T, D> Ord for FileId<T, D> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key.cmp(&other.key)
    }
}

impl<T, D> PartialOrd for FileId<T, D> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T, D> Hash for FileId<T, D> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.key.hash(hasher);
    }
}

impl<T, D> fmt::Debug for FileId<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let FileKey { serial, fd } = self.key;
        f.debug_struct("FileId").field("fd", &fd).field("serial", &serial).finish()
    }
}

/// The event that is passed to a file's handler.
#[derive(Debug)]
pub struct FileEvent<'a, T, D = ()> {
    /// The id of the registration.
    pub id: FileId<T, D>,
    /// The registered file. The standard library's sockets read and write through a shared reference.
    pub io: &'a T,
    /// The data from [`create_file_event_with`](EventLoop::create_file_event_with).
    pub data: &'a mut D,
    /// The ready directions that this call handles, plus [`Mask::HANGUP`] and [`Mask::ERROR`] if the
    /// kernel reports them.
    pub ready: Mask,
    errno: i32,
}

impl<T, D> FileEvent<'_, T, D> {
    /// Returns the error that made the loop stop watching this file, if this call reports one.
    ///
    /// A change of interest is submitted to the kernel before the next poll. If that fails, the file is
    /// paused and its handler is called once, with [`Mask::ERROR`]. Close the file, or retry with
    /// [`set_file_events`](EventLoop::set_file_events).
    #[must_use]
    pub fn watch_error(&self) -> Option<io::Error> {
        (self.errno != 0).then(|| io::Error::from_raw_os_error(self.errno))
    }
}

/// The untyped part of a [`FileEvent`], small enough for one register.
#[derive(Clone, Copy, Debug)]
pub(super) struct RawFileEvent {
    pub(super) fd: RawFd,
    pub(super) ready: Mask,
    /// Zero, unless the watch has failed.
    pub(super) errno: u16,
}

/// The values that the application passed at registration.
pub(super) struct IoAndData<T, D> {
    pub(super) io: T,
    pub(super) data: RefCell<D>,
}

impl<T, D: 'static> IoAndData<T, D> {
    /// Calls `callback` with a [`FileEvent`] that borrows the file and its data.
    pub(super) fn with_event(
        &self,
        serial: Serial,
        event: RawFileEvent,
        callback: impl FnOnce(FileEvent<'_, T, D>),
    ) {
        let RawFileEvent { fd, ready, errno } = event;
        let id = FileId::new(FileKey { serial, fd });
        let errno = i32::from(errno);
        let io = &self.io;

        // If `D` is `()`, the `RefCell` is not borrowed, so that a reentrant handler can be re-entered.
        match (&mut () as &mut dyn Any).downcast_mut() {
            Some(data) => callback(FileEvent { id, io, data, ready, errno }),
            None => callback(FileEvent { id, io, data: &mut self.data.borrow_mut(), ready, errno }),
        }
    }
}

/// A file with its initial handler. Each `Any` is the file's [`IoAndData`].
pub(super) trait Registration<S, B: ApiBackend> {
    fn call_handler(
        &self,
        el: &mut EventLoop<S, B>,
        state: &mut S,
        serial: Serial,
        event: RawFileEvent,
    );
    fn io_and_data(&self) -> &dyn Any;
    fn io_and_data_mut(&mut self) -> &mut dyn Any;
    /// Returns `None` while a handler borrows the file.
    fn into_io_and_data(self: Rc<Self>) -> Option<Box<dyn Any>>;
}

impl<S, B: ApiBackend, T: 'static, D: 'static, H> Registration<S, B> for (IoAndData<T, D>, H)
where
    H: Fn(&mut EventLoop<S, B>, &mut S, FileEvent<'_, T, D>),
{
    fn call_handler(
        &self,
        el: &mut EventLoop<S, B>,
        state: &mut S,
        serial: Serial,
        event: RawFileEvent,
    ) {
        let (io_and_data, handler) = self;
        io_and_data.with_event(serial, event, |event| handler(el, state, event));
    }

    fn io_and_data(&self) -> &dyn Any {
        &self.0
    }

    fn io_and_data_mut(&mut self) -> &mut dyn Any {
        &mut self.0
    }

    fn into_io_and_data(self: Rc<Self>) -> Option<Box<dyn Any>> {
        Some(Box::new(Rc::into_inner(self)?.0))
    }
}

/// A handler added after registration, for one direction or both. The `Any` is the file's
/// [`IoAndData`].
pub(super) type AddedHandler<S, B> =
    Rc<dyn Fn(&mut EventLoop<S, B>, &mut S, &dyn Any, Serial, RawFileEvent)>;
