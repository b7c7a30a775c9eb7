//! The events that a connection has yet to report to the application.

use super::input::InputBuffer;

/// Listed in the order of their priority.
#[derive(Debug)]
pub(crate) enum Event {
    Opened,
    /// The output queue is empty: `true` if the kernel accepted all of it, `false` if it was discarded.
    Sent(bool),
    Closed,
    Shutdown,
    Drained,
    Input(Box<InputBuffer>),
    /// The peer's EOF, with the input that was never consumed.
    Eof(Option<Box<InputBuffer>>),
}

/// An [`Event`] without its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EventKind {
    Opened,
    Sent,
    Closed,
    Shutdown,
    Drained,
    Input,
    Eof,
}

#[derive(Debug, Default)]
pub(super) struct PendingEvents {
    /// One bit for each [`EventKind`] that cannot be derived from the rest of the connection's state.
    bits: u8,
    /// The event whose callback is running.
    running: Option<EventKind>,
}

impl PendingEvents {
    #[inline]
    pub(super) fn insert(&mut self, kind: EventKind) {
        self.bits |= 1 << kind as u8;
    }

    #[inline]
    pub(super) fn contains(&self, kind: EventKind) -> bool {
        self.bits & 1 << kind as u8 != 0
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.bits == 0
    }

    #[inline]
    pub(super) fn running(&self) -> Option<EventKind> {
        self.running
    }

    #[inline]
    pub(super) fn begin_callback(&mut self, kind: EventKind) {
        self.bits &= !(1 << kind as u8);
        self.running = Some(kind);
    }

    #[inline]
    pub(super) fn end_callback(&mut self) {
        self.running = None;
    }
}
