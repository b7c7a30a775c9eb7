//! Methods that only bindings to other languages need.

use std::collections::TryReserveError;
use std::os::fd::AsFd;

use ae_backend::{ApiBackend, Fired, Mask};

use crate::error::{Refused, Result};
use crate::event_loop::EventLoop;
use crate::files::{FileEvent, FileId};

/// Methods of [`EventLoop`] for bindings to other languages.
pub trait Bindings<S> {
    /// As [`EventLoop::create_file_event`], but a nested iteration may re-enter `handler`.
    ///
    /// # Errors
    /// As [`EventLoop::create_file_event`].
    fn create_reentrant_file_event<T: AsFd + 'static>(
        &mut self,
        io: T,
        mask: Mask,
        handler: impl Fn(&mut Self, &mut S, FileEvent<'_, T>) + 'static,
    ) -> Result<FileId<T>, Refused<T>>;

    /// As [`EventLoop::add_file_event`], but a nested iteration may re-enter `handler`. It re-registers
    /// the fd immediately, so it also works if foreign code has closed and reused the fd.
    ///
    /// # Errors
    /// `id` is stale, or the kernel rejects the fd.
    fn add_reentrant_file_event<T: 'static>(
        &mut self,
        id: FileId<T>,
        mask: Mask,
        handler: impl Fn(&mut Self, &mut S, FileEvent<'_, T>) + 'static,
    ) -> Result<()>;

    /// Returns the events that this iteration will dispatch next, so that a binding can process several
    /// of them in one call to a file's handler.
    ///
    /// The iterator ends before the first event that is stale, outside its file's interest, a hang-up or
    /// an error. It is empty if one of these applies to the event that is being handled.
    fn file_events_ahead(&self) -> impl Iterator<Item = Fired>;

    /// Skips the first `count` events of [`file_events_ahead`](Self::file_events_ahead), without counting
    /// them as handled. After a nested iteration has polled, no events remain to be skipped.
    fn skip_file_events(&mut self, count: usize);

    /// Reserves capacity for one more timer, so that creating it cannot abort on allocation failure.
    ///
    /// # Errors
    /// Allocation fails.
    fn reserve_time_event(&mut self) -> Result<(), TryReserveError>;
}

impl<S, B: ApiBackend> Bindings<S> for EventLoop<S, B> {
    fn create_reentrant_file_event<T: AsFd + 'static>(
        &mut self,
        io: T,
        mask: Mask,
        handler: impl Fn(&mut Self, &mut S, FileEvent<'_, T>) + 'static,
    ) -> Result<FileId<T>, Refused<T>> {
        self.register_file(io, (), mask, false, handler)
    }

    fn add_reentrant_file_event<T: 'static>(
        &mut self,
        id: FileId<T>,
        mask: Mask,
        handler: impl Fn(&mut Self, &mut S, FileEvent<'_, T>) + 'static,
    ) -> Result<()> {
        self.add_handler(id, mask, false, handler)
    }

    fn file_events_ahead(&self) -> impl Iterator<Item = Fired> {
        self.files.peek_events()
    }

    fn skip_file_events(&mut self, count: usize) {
        self.files.skip_events(count);
    }

    fn reserve_time_event(&mut self) -> Result<(), TryReserveError> {
        self.timers.reserve()
    }
}
