//! A connection's phase, why it is closing, and the events that it has yet to report.
//!
//! | Phase | Input | Output | Next phase | When |
//! |---|---|---|---|---|
//! | `Connecting` | | queued | `Handshaking` or `Open` | the socket connects |
//! | `Handshaking` | TLS records | queued; handshake records are written | `Open` | the handshake completes |
//! | `Open` | delivered | written | `Closing` | the application closes it |
//! | | | | `Failing` | the system reports an error |
//! | | | | `Closed` | both directions have ended |
//! | `Closing` | discarded | written, then FIN | `Closed` | the peer's EOF or an error arrives, or delivery is confirmed |
//! | `Failing` | what has arrived is delivered | discarded | `Closed` | all of it is delivered |
//! | `Closed` | a stream's stays readable | discarded | `Reported` | the close event is dispatched |
//!
//! A connection that is closed before it opens enters `Closing` instead of `Open`. An abort, a limit or a timeout
//! leads from any of the first five phases to `Closed`.
//!
//! A `Closing` connection keeps reading because closing a socket with unread input makes the kernel send a reset,
//! which can destroy the undelivered part of the reply.

use std::sync::Arc;

use super::events::PendingEvents;
use super::reason::Reason;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Connecting,
    Handshaking,
    Open,
    Closing,
    Failing,
    Closed,
    Reported,
}

/// The progress of the loop's shutdown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ShutdownState {
    None,
    Begun,
    /// The deadline has passed, and the connection only passes its queued output to the kernel.
    Overdue,
}

#[derive(Debug)]
pub(super) struct Lifecycle {
    phase: Phase,
    /// `None` also after a close in which both directions simply ended. Every error of a stream shares it.
    reason: Option<Arc<Reason>>,
    shutdown: ShutdownState,
    is_outbound: bool,
    has_opened: bool,
    pub(super) events: PendingEvents,
}

impl Lifecycle {
    pub(super) fn new(phase: Phase) -> Self {
        Self {
            phase,
            reason: None,
            shutdown: ShutdownState::None,
            is_outbound: phase == Phase::Connecting,
            has_opened: false,
            events: PendingEvents::default(),
        }
    }

    #[inline]
    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn set_phase(&mut self, phase: Phase) {
        self.phase = phase;
    }

    /// Enters `Open`, or `Closing` if the application has closed the connection already.
    pub(super) fn open(&mut self) {
        self.has_opened = true;
        self.phase = if self.reason.is_some() { Phase::Closing } else { Phase::Open };
    }

    pub(super) fn has_opened(&self) -> bool {
        self.has_opened
    }

    #[inline]
    pub(super) fn is_outbound(&self) -> bool {
        self.is_outbound
    }

    #[inline]
    pub(super) fn is_opening(&self) -> bool {
        matches!(self.phase, Phase::Connecting | Phase::Handshaking)
    }

    /// Returns `true` in the phases in which application data is written to the socket.
    #[inline]
    pub(super) fn is_sending(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Closing)
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed | Phase::Reported)
    }

    pub(super) fn reason(&self) -> Option<&Arc<Reason>> {
        self.reason.as_ref()
    }

    pub(super) fn set_reason(&mut self, reason: Reason) {
        self.reason = Some(Arc::new(reason));
    }

    pub(super) fn take_reason(&mut self) -> Option<Reason> {
        Arc::into_inner(self.reason.take()?)
    }

    #[inline]
    pub(super) fn shutdown(&self) -> ShutdownState {
        self.shutdown
    }

    pub(super) fn advance_shutdown(&mut self, state: ShutdownState) {
        self.shutdown = self.shutdown.max(state);
    }
}
